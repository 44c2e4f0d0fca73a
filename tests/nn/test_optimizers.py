import numpy as np
import pytest

import toolkit as tk
from tests.bounded import Bounded
from tests.support import FLOATS, assert_close, normal

RATES = [0.1, 0.05, 0.2]


def reference_adamw(values, grads, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    mean = square_mean = 0
    for step, (rate, grad) in enumerate(zip(RATES, grads, strict=True), start=1):
        mean = betas[0] * mean + (1 - betas[0]) * grad
        square_mean = betas[1] * square_mean + (1 - betas[1]) * grad**2
        direction = mean / (1 - betas[0] ** step) / (np.sqrt(square_mean / (1 - betas[1] ** step)) + eps)
        values = values * (1 - rate * weight_decay) - rate * direction
    return values


def reference_sgd(values, grads, momentum=0, weight_decay=0):
    velocity = 0
    for rate, grad in zip(RATES, grads, strict=True):
        velocity = momentum * velocity + grad + weight_decay * values
        values = values - rate * velocity
    return values


def train(parameter, optimizer, grads):
    for rate, grad in zip(RATES, grads, strict=True):
        optimizer.lr = rate
        optimizer.zero_grad()
        parameter.backward(grad)
        optimizer.step()


CASES = {
    "adamw": (tk.nn.AdamW, reference_adamw, {"weight_decay": 0.3}),
    "adamw without averaging": (tk.nn.AdamW, reference_adamw, {"betas": (0, 0), "eps": 0.5}),
    "sgd": (tk.nn.SGD, reference_sgd, {}),
    "sgd with momentum": (tk.nn.SGD, reference_sgd, {"momentum": 0.8, "weight_decay": 0.2}),
}


def check(name, parameter):
    optimizer, reference, settings = CASES[name]
    start = Bounded(parameter.numpy())
    grads = [normal(*parameter.shape, dtype=parameter.dtype, seed=seed) for seed in (1, 2, 3)]
    train(parameter, optimizer([parameter], **settings), grads)
    assert_close(parameter, reference(start, map(Bounded, grads), **settings))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(40, 8), (7,)], ids=str)
def test_steps_match_the_formula(device, name, shape):
    check(name, tk.tensor(normal(*shape), device=device, requires_grad=True))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_dtype(device, dtype):
    check("adamw", tk.tensor(normal(40, 8), dtype, device, requires_grad=True))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("placements", [[tk.Replicate(), tk.Replicate()], [tk.Replicate(), tk.Shard(0)]], ids=str)
def test_replicas_are_updated_once(device, name, placements):
    check(name, tk.shard(normal(4, 8), tk.Mesh({"a": 2, "b": 3}), placements, device, requires_grad=True))


def test_a_saved_optimizer_goes_on_where_it_stopped(tmp_path):
    grads = [normal(8, seed=seed) for seed in (1, 2, 3)]
    first, second = (tk.tensor(normal(8), requires_grad=True) for _ in range(2))
    optimizer, resumed = tk.nn.Adam([first]), tk.nn.Adam([second])
    train(first, optimizer, grads)
    tk.save(optimizer.state_dict(), tmp_path / "state")
    resumed.load_state_dict(tk.load(tmp_path / "state"))
    with tk.no_grad():
        second.copy_(first)
    train(first, optimizer, grads)
    train(second, resumed, grads)
    np.testing.assert_array_equal(first.numpy(), second.numpy())


@pytest.mark.parametrize("settings", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": "small"}, {"parameters": []}], ids=str)
def test_bad_settings_are_named(settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))}: "):
        tk.nn.AdamW(**{"parameters": [tk.tensor([1.0], requires_grad=True)], **settings})


@pytest.mark.parametrize("wrap", [lambda step: step, tk.to_static(cuda_graph=True)], ids=["eager", "graph"])
def test_adam_counts_the_steps_of_each_parameter(device, wrap):
    early, late = (tk.tensor([0.0], device=device, requires_grad=True) for _ in range(2))
    step = wrap(tk.nn.Adam([early, late], lr=1.0).step)
    early.grad = tk.tensor([1.0], device=device)
    for count in range(20):
        late.grad = early.grad if count in (12, 13, 14, 18) else None
        step()
    np.testing.assert_allclose([early.item(), late.item()], [-20, -4], rtol=1e-6, equal_nan=False)


def mixed_parameters(device):
    mesh = tk.Mesh({"a": 3})
    whole = [tk.tensor(normal(*shape), device=device, requires_grad=True) for shape in [(40, 8), (7,), (0, 3), (7,)]]
    split = [tk.shard(normal(rows, 8), mesh, [tk.Shard(0)], device, requires_grad=True) for rows in (2, 5)]
    others = [tk.shard(normal(5, 8), mesh, [each], device, requires_grad=True) for each in (tk.Replicate(),) * 2]
    return [*whole, *split, *others, tk.tensor(normal(40, 8), tk.bfloat16, device, requires_grad=True)]


@pytest.mark.parametrize("name", ["adamw", "sgd with momentum"])
def test_parameters_that_share_a_call_step_as_they_would_alone(device, name):
    kind, _, settings = CASES[name]
    together, alone = mixed_parameters(device), mixed_parameters(device)
    optimizers = [kind(together, **settings), *(kind([each], **settings) for each in alone)]
    for step in range(5):
        for optimizer in optimizers:
            optimizer.zero_grad()
        for index, pair in enumerate(zip(together, alone, strict=True)):
            for each in pair if (step, index) != (1, 1) else ():  # so one parameter's step count falls behind
                each.backward(normal(*each.shape, dtype=each.dtype, seed=10 * step + index))
        for optimizer in optimizers if step != 1 else [*optimizers[:2], *optimizers[3:]]:
            optimizer.step()
    for found, expected in zip(together, alone, strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_a_step_has_one_call_for_each_dtype_and_placement():
    parameters = mixed_parameters("meta")
    optimizer = tk.nn.AdamW(parameters)

    def step():
        for each in parameters:
            each.grad = each.detach()
        optimizer.step()

    steps = [each for each in tk.to_static(step).trace().forward.steps if "adamw" in each.op]
    assert [(each.op, len(each.mutates)) for each in steps] == [
        *(("foreach_adamw", 3 * count) for count in (4, 2, 2)),
        ("adamw", 4),
    ]
    assert sum(each.flops for each in steps) == 14 * sum(each.size for each in parameters)


def test_a_gradient_that_does_not_fit_is_refused_among_others():
    parameters = [tk.tensor(normal(3), device="cpu", requires_grad=True) for _ in range(3)]
    optimizer = tk.nn.SGD(parameters)
    for each, dtype in zip(parameters, (tk.float32, tk.float64, tk.float32), strict=True):
        each.grad = tk.tensor(normal(3), dtype, "cpu")
    with pytest.raises(TypeError, match="sgd: grad: got dtype float64, wanted float32"):
        optimizer.step()

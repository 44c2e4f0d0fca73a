"""Pipelines equal one device. `test_under_mpi.py` repeats the tests named `on_four` with real ranks."""

import functools
import gc
import itertools
import re

import numpy as np
import pytest

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.parallel.equal import (
    F64,
    IDS,
    LABELS,
    Net,
    X,
    Y,
    assert_equals_one_device,
    assert_same,
    decoder,
    plain_step,
    results,
    seeded,
    sent,
    squared_error,
    transformer,
)
from tests.support import assert_close
from toolkit.devices import get_device
from toolkit.parallel import Colwise, Pipeline, Rowwise, Schedule, Stage, Stages

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
TWO = tk.Mesh({"pp": 2})
SOME_LABELS = np.where(np.arange(64).reshape(8, 8) % 11 < np.arange(8)[:, None], -100, LABELS)
SOME_LABELS[2:4] = -100


def staged(mesh, **strategy):
    return functools.partial(tk.parallelize, mesh=mesh, **{"pipeline": "pp", **strategy})


def piped(microbatches=4, schedule="1f1b", **options):
    return lambda model, *batch, **named: Pipeline(model, microbatches, schedule, **options)(*batch, **named)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("recompute", [False, True])
def test_each_schedule_with_dropout_tied_tables_and_missing_labels_on_four(schedule, recompute):
    build = functools.partial(transformer, layers=5, dropout=0.2, recompute=recompute)
    spread = staged(mesh_of_four(pp=2, tp=2), tensor="tp", sequence=True, vocabulary="tp")
    assert_equals_one_device(build, spread, (IDS, SOME_LABELS), piped(4, schedule))


@pytest.mark.parametrize(
    ("axes", "strategy", "settings", "options"),
    [
        ({"pp": 4}, {}, {"tie_embeddings": False, "layers": 6}, {"schedule": "zero_bubble"}),
        ({"dp": 2, "pp": 2}, {"data": "dp"}, {"residual_dropout": 0.1}, {"schedule": "interleaved"}),
        ({"pp": 2, "dp": 2}, {"sharded_parameters": "dp"}, {}, {}),
        (
            {"pp": 2, "dp": 2},
            {"sharded_parameters": "dp"},
            {"recompute": True},
            {"reduce_each": True, "schedule": "zero_bubble"},
        ),
        ({"pp": 2, "cp": 2}, {"context": "cp"}, {"attention_dropout": 0.2}, {}),
        ({"pp": 2, "ep": 2}, {"expert": "ep"}, {"experts": 4, "aux_loss_weight": 0}, {"microbatches": 2}),
        ({"dp": 2, "tp": 2}, {"data": "dp", "tensor": "tp", "pipeline": None}, {}, {}),
    ],
)
def test_it_composes_on_four(axes, strategy, settings, options):
    build = functools.partial(decoder, **settings)
    assert_equals_one_device(build, staged(mesh_of_four(**axes), **strategy), (IDS, LABELS), piped(**options))


def test_everything_at_once():
    mesh = tk.Mesh({"pp": 2, "dp": 2, "cp": 2, "tp": 2})
    spread = staged(
        mesh, sharded_parameters="dp", expert="dp", context="cp", tensor="tp", vocabulary="tp", sequence=True
    )
    build = functools.partial(decoder, experts=4, expert_layers=[1, 2], aux_loss_weight=0, recompute=True)
    packing = {"segment_ids": np.tile(np.arange(8) // 3, (8, 1))}
    assert_equals_one_device(build, spread, (IDS, LABELS), piped(2, "interleaved"), **packing)


def test_experts_take_each_microbatch_for_a_batch():
    build = functools.partial(transformer, experts=4, layers=2, sparse_embeddings=True, tie_embeddings=False)
    model = seeded(build)
    loss = sum(model.loss(*part) for part in zip(np.split(IDS, 2), np.split(LABELS, 2), strict=True)) / 2
    loss.backward()
    other = staged(TWO)(seeded(build))
    assert_same(results(other, piped(2)(other, IDS, LABELS)), results(model, loss))
    assert isinstance(other.tokens.weight.grad, tk.SelectedRows)


def stack():
    sizes = [6, 5, 7, 4, 6]
    layers = [(tk.nn.Linear(*pair, **F64), tk.tanh, tk.nn.Dropout(0.1)) for pair in itertools.pairwise(sizes)]
    return tk.nn.Sequential(*sum(layers, ()))


@pytest.mark.parametrize(
    ("plan", "schedule", "chunks"),
    [
        ({"": Stages("pp")}, "gpipe", [0, 0, 1, 1]),
        ({"": Stages("pp", sizes=[3, 1])}, Schedule(["F1 F0 B0 W0 B1 W1", "F1 F0 B0 B1 W1 W0"]), [0, 0, 0, 1]),
        ({"": Stages("pp", sizes=[3, 9])}, "1f1b", [0, 1, 1, 1]),
        ({"": Stages("pp")}, "interleaved", [0, 1, 2, 3]),
    ],
)
def test_a_users_sequential_and_the_gradient_of_its_input(plan, schedule, chunks):
    model, (x, other_x) = seeded(stack), (tk.tensor(X, device="cpu", requires_grad=True) for _ in range(2))
    (loss := squared_error(model(x), Y)).backward()
    other = tk.parallelize(seeded(stack), TWO, plan=plan)
    found = results(other, Pipeline(other, 2, schedule, loss=squared_error)(other_x, Y))
    assert_same(found | {"x": other_x.grad.numpy()}, results(model, loss) | {"x": x.grad.numpy()})
    assert [layer.weight.mesh for layer in other[::3]] == [TWO.stage("pp", chunk) for chunk in chunks]


def test_a_staged_model_also_runs_as_it_is_on_four(tmp_path):
    model, _ = assert_equals_one_device(decoder, staged(mesh_of_four(pp=2, tp=2), tensor="tp"), (IDS, LABELS))
    plain = seeded(decoder)
    assert np.array_equal(model.generate(IDS[:2, :3], 4), plain.generate(IDS[:2, :3], 4))
    with tk.no_grad():
        assert_close(Pipeline(model, 2)(IDS, LABELS), plain.loss(IDS, LABELS).numpy(), 1e-12)
    plain.load_state_dict(decoder().state_dict())
    model.load_state_dict(plain.state_dict())
    assert_close(model(IDS), plain(IDS).numpy(), 1e-10, terms=100)


@pytest.mark.parametrize("wrap", [lambda step: step, tk.to_static, functools.partial(tk.to_static, cuda_graph=True)])
def test_training_with_clipping_on_four(wrap):
    def trained(model, make_step, wrap):
        optimizer = tk.nn.AdamW(model.parameters(), lr=0.01, eps=1e-3)  # before the layers are dealt out anew
        forward_and_backward = make_step(model)

        @wrap
        def step(ids, labels):
            optimizer.zero_grad()
            loss = forward_and_backward(ids, labels)
            tk.nn.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        return results(model, [step(IDS, LABELS) for _ in range(4)][-1])

    build = functools.partial(decoder, residual_dropout=0.1)
    wanted = trained(seeded(build), lambda model: functools.partial(plain_step, model), lambda step: step)
    model = staged(mesh_of_four(pp=2, dp=2), data="dp")(seeded(build))
    assert_same(trained(model, lambda model: Pipeline(model, 2, "interleaved"), wrap), wanted)


def test_a_checkpoint_moves_between_a_pipeline_and_one_device(tmp_path):
    model, plain = staged(TWO)(seeded(decoder)), decoder()
    optimizers = [tk.nn.AdamW(each.parameters()) for each in (model, plain)]
    Pipeline(model, 2)(IDS, LABELS)
    optimizers[0].step()
    tk.save_checkpoint(tmp_path / "run", model, optimizers[0])
    tk.load_checkpoint(tmp_path / "run", plain, optimizers[1])
    tk.load_checkpoint(tmp_path / "run", model, optimizers[0])
    for first, second in (model, plain), optimizers:
        assert all(
            np.array_equal(each.numpy(), second.state_dict()[name].numpy()) for name, each in first.state_dict().items()
        )


def test_gradients_add_up_over_calls_and_a_change_is_noticed():
    model = staged(TWO)(seeded(Net))
    step = Pipeline(model, 2)
    once = results(model, step(X, Y))
    with tk.parallel.no_sync():
        step(X, Y)
    assert_same(results(model, 3 * step(X, Y)), {name: 3 * each for name, each in once.items()})
    model.zero_grad()
    model.first.weight.requires_grad = False
    assert results(model, step(X, Y)).keys() == once.keys() - {"first.weight"}


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("zero_bubble", 1), ("interleaved", 2)])
def test_a_boundary_moves_the_activations_once_each_way_and_gradients_are_reduced_once(schedule, chunks):
    mesh, config = tk.Mesh({"pp": 4, "dp": 2}), tk.models.DecoderConfig(layers=8, width=64)
    model, ids = staged(mesh, data="dp")(tk.models.Decoder(config, tk.bfloat16, "meta")), np.zeros((16, 32), np.int32)
    logs = []
    for microbatches in 1, 8:
        with tk.ledger() as log:
            Pipeline(model, microbatches, schedule)(ids, ids)
        logs.append(log)
    for phase in "forward", "backward":
        activations = [
            each for each in log.entries if each.collective == "send" and each.source.ndim == 3 and each.phase == phase
        ]
        assert [each.total_bytes for each in activations] == [2 * 32 * 64 * 2] * 8 * (4 * chunks - 1)
    tables = [each.phase for each in log.entries if each.collective == "send" and each.source.shape == (256, 64)]
    assert tables == ["forward", "backward"]
    assert sent(logs[1], op="grad") == sent(logs[0], op="grad")


def test_activations_in_flight_follow_the_schedule():
    """Measured in the allocator, over all stages, in units of what one stage saves for one microbatch."""
    pool, x = get_device("cpu").pool, np.ones((8 * 4096, 8), np.float32)

    def peak(schedule, microbatches):
        layers = [each for _ in range(4) for each in (tk.nn.Linear(8, 8, device="cpu"), *[tk.tanh] * 40)]
        step = Pipeline(
            staged(tk.Mesh({"pp": 4}))(tk.nn.Sequential(*layers)), microbatches, schedule, loss=squared_error
        )
        gc.collect()
        pool.peak_bytes = before = pool.bytes_in_use
        step(x[: microbatches * 4096], x[: microbatches * 4096])
        return (pool.peak_bytes - before) / (41 * x.nbytes / 8)

    assert peak("gpipe", 8) == pytest.approx(4 * 8, abs=1.5)
    assert peak("1f1b", 8) == pytest.approx(4 + 3 + 2 + 1, abs=1.5)
    assert peak("1f1b", 4) == pytest.approx(4 + 3 + 2 + 1, abs=1.5)


def masked_mean(out, y):
    kept = y.ne(-100).astype(out.dtype)
    return (out.sum(-1) ** 2 * kept).sum() / kept.sum().clamp(1)


LOSSES = {
    "another ignored label": (lambda out, y: tk.ops.cross_entropy(out, y.clamp(0) % 3, ignore_index=0), {}),
    "shifted": (lambda out, y: tk.ops.cross_entropy(out[:, :-1], y[:, 1:]), {}),
    "with a plain mean": (lambda out, y: tk.ops.cross_entropy(out, y) + (out * out).mean(), {}),
    "summed": (lambda out, y: tk.ops.cross_entropy(out, y, reduction="sum"), {}),
    "written out": (masked_mean, {}),
    "weighted": (
        lambda out, y: masked_mean(out[:, 2:], y[:, 2:]),
        {"weight": lambda x, labels: labels[:, 2:].ne(-100).sum()},
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_microbatch_counts_for_what_its_loss_divides_by(name):
    (loss, options), model = LOSSES[name], seeded(lambda: decoder(layers=2))
    (wanted := loss(model(IDS), tk.tensor(SOME_LABELS, device="cpu"))).backward()
    other = staged(tk.Mesh({"pp": 2, "dp": 2}), data="dp")(seeded(lambda: decoder(layers=2)))
    found = Pipeline(other, 4, loss=loss, **options)(IDS, labels=SOME_LABELS)
    assert_same(results(other, found), results(model, wanted))


class Awkward(Net):
    """A layer that is used twice, a buffer that all stages read, a dict, and a loss that goes round the call."""

    def __init__(self):
        super().__init__(layers=3)
        self.blocks.insert(2, self.blocks[0])
        self.shift = tk.randn(6, **F64)

    def loss(self, batch, mixing):
        x = self.first(batch["x"])
        for block in self.blocks:
            x = block(x + self.shift) * mixing[0, 0]
        return squared_error(self.last(x), batch["y"]) * mixing.mean()


def test_an_awkward_model():
    mixing, spread = np.linspace(0.5, 1, 64).reshape(8, 8), staged(tk.Mesh({"pp": 2, "dp": 2}), data="dp")
    _, log = assert_equals_one_device(Awkward, spread, ({"x": X, "y": Y},), piped(whole=["mixing"]), mixing=mixing)
    assert sent(log, "all_reduce", op="grad")
    with pytest.raises(ValueError, match=r"argument 1 has 3 rows, and the batch 8; .* whole=\[1\]"):
        piped()(Awkward(), {"x": X, "y": Y}, mixing[:3])


class Backwards(Net):
    def __init__(self):
        self.blocks = Net().blocks
        self.first, self.last = tk.nn.Linear(6, 6, **F64), tk.nn.Linear(6, 6, **F64)


def test_a_layer_on_the_wrong_stage_is_refused_and_can_be_moved():
    with pytest.raises(ValueError, match=r"depends on .*first\.weight, which lies on stage 1.*tk\.parallel\.Stage"):
        piped(2)(staged(TWO)(Backwards()), X, Y)
    plan = {"first": Stage("pp", 0), "blocks.*.up": Colwise("tp"), "blocks.*.down": Rowwise("tp")}
    assert_equals_one_device(Backwards, staged(tk.Mesh({"pp": 2, "tp": 2}), plan=plan), (X, Y), piped(2, "zero_bubble"))


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: piped(3)(staged(TWO)(Net()), X, Y), ValueError, "a batch of 8, wanted a multiple of microbatches = 3"),
        (lambda: Pipeline(Net(), 2, "2f2b"), ValueError, "one of gpipe, 1f1b, interleaved, zero_bubble"),
        (lambda: Pipeline(Net(), 1, Schedule(["F0 B0"] * 2)), ValueError, "it is for 2 stages"),
        (lambda: Pipeline(Net(), 2, Schedule(["F0 B0"])), ValueError, "it has 1 microbatches"),
        (lambda: staged(tk.Mesh({"pp": 3}))(Net()), ValueError, "got 2 layers with parameters"),
        (lambda: Pipeline(staged(TWO)(Net()), 2, "interleaved"), ValueError, "at least one for each of 4 stages"),
        (lambda: staged(TWO)(tk.nn.Linear(2, 2)), ValueError, "no list of layers"),
        (lambda: staged(TWO, data="pp")(Net()), ValueError, "does not also split the batch"),
        (lambda: staged(TWO, plan={"first": Colwise("pp")})(Net()), ValueError, "splits nothing else"),
        (
            lambda: tk.parallelize(Net(), TWO, plan={"blocks": Stages("pp", [1, 2])}),
            ValueError,
            "add up to the 2 layers",
        ),
        (lambda: piped(2)(staged(TWO)(stack()), X, Y), TypeError, "give loss=f(output, labels)"),
        (lambda: piped(2, loss=lambda out, y: out)(Net(), X, Y), ValueError, "wanted a tensor with one element"),
    ],
)
def test_mistakes_are_named(run, error, message):
    with pytest.raises(error, match=re.escape(message)):
        run()


def test_sixteen_bit_microbatches_are_added_in_float32(device):
    layers = [tk.nn.Linear(1, 1, bias=False, dtype=tk.bfloat16, device=device) for _ in range(2)]
    model = staged(tk.Mesh({"pp": 2, "dp": 2}), data="dp")(tk.nn.Sequential(*layers))
    model.load_state_dict({name: np.ones((1, 1)) for name in model.state_dict()})
    x = np.repeat([256] + [1] * 15, 2).astype(tk.bfloat16)[:, None]  # in bfloat16, 256 + 1 is 256
    Pipeline(model, 16, loss=lambda out, y: out.sum())(x, x)
    assert [layer.weight.grad.item() for layer in layers] == [2 * 272 / 16] * 2  # 271, rounded once

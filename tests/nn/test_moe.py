"""The dropless layer and the routers, against every expert applied to every token."""

import numpy as np
import pytest
from scipy import special

import toolkit as tk
from tests.comm.ranks import COMM
from tests.program.models import MODES, assert_like_eager
from tests.support import assert_close, normal

WIDTH, HIDDEN, EXPERTS, K = 8, 6, 6, 2


class Hashed(tk.nn.Module):
    """A user's router, with a parameter of its own. It leaves some choices empty, and names some experts twice."""

    def __init__(self):
        self.gain = tk.nn.Parameter(tk.tensor(np.array([0.0, 2.0]), device="cpu"))

    def forward(self, x, logits, k, bias):
        return (x[:, :k] * 100).astype(tk.int64) % (EXPERTS + 1) - 1, logits[:, :k] * self.gain.to(x.device, x.dtype)


ROUTERS = {
    "default": None,
    "mixtral": tk.nn.TopK(normalize=True, z_loss=0.1),
    "deepseek": tk.nn.TopK("sigmoid", True, 2.5, expert_groups=3, top_groups=2),
    "expert choice": tk.nn.ExpertChoice(groups=4),
    "own": Hashed,
}
PLANS = {
    "ep": ({"ep": 2}, {"expert": "ep"}),
    "uneven ep": ({"ep": 4}, {"expert": "ep"}),
    "dp ep tp": ({"dp": 2, "ep": 2, "tp": 2}, {"data": "dp", "expert": "ep", "tensor": "tp"}),
    "ep before dp": ({"ep": 3, "dp": 2}, {"data": "dp", "expert": "ep"}),
    "stored in slices": ({"dp": 2, "ep": 2}, {"sharded_parameters": "dp", "expert": "ep"}),
}


def layer(router="default", device="cpu", dtype=tk.float64, capacity_factor=None, **options):
    tk.seed(0)
    chosen, options = Hashed() if router == "own" else ROUTERS[router], {"activation": "swiglu"} | options
    moe = tk.nn.MoE(WIDTH, HIDDEN, EXPERTS, K, capacity_factor, 4, True, dtype, device, router=chosen, **options)
    with tk.no_grad():
        for each in (moe.corr_bias, moe.up_bias, moe.down_bias):
            if each is not None:
                each.copy_(normal(*each.shape) / 20)
    return moe


def every_expert_on_every_token(moe, x):
    logits = x @ moe.router
    expert_id, weights, *_ = (moe.choose or tk.nn.TopK())(x, logits, K, moe.corr_bias)
    out = x * 0 if moe.shared is None else moe.shared(x)
    for expert in range(EXPERTS):
        if moe.gate_weight is None:
            hidden = tk.ops.gelu(x @ moe.up_weight[expert] + moe.up_bias[expert], "tanh")
        else:
            hidden = tk.silu(x @ moe.gate_weight[expert]) * (x @ moe.up_weight[expert])
        answer = hidden @ moe.down_weight[expert] + (0 if moe.down_bias is None else moe.down_bias[expert])
        out = out + answer * (weights * (expert_id == expert)).sum(1, keepdims=True)
    return out


def tokens(count=24, device="cpu", mesh=None, dtype=tk.float64, seed=0):
    values = normal(count, WIDTH, dtype=dtype, seed=seed)
    if mesh is None:
        return tk.tensor(values, device=device, requires_grad=True)
    placements = [tk.Replicate() if name == "tp" else tk.Shard(0) for name in mesh.axis_names]
    return tk.shard(values, mesh, placements, device, requires_grad=True)


def results(moe, x, function=None):
    moe.zero_grad()
    out = (function or moe)(x)
    out.backward(normal(*out.shape, dtype=out.dtype, seed=9))
    return [out, x.grad, *(each.grad for each in moe.parameters())]


def assert_agree(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        assert_close(got, wanted, terms=16)  # sums of a few dozen terms of about unit size


@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "shared_hidden": 5}], ids=str)
@pytest.mark.parametrize("router", ROUTERS)
def test_values_and_gradients(router, options):
    moe = layer(router, **options)
    assert_agree(results(moe, tokens()), results(moe, tokens(), lambda x: every_expert_on_every_token(moe, x)))


@pytest.mark.parametrize("router", ["deepseek", "expert choice"])
def test_the_devices_agree(device, router):
    found, expected = (
        results(layer(router, each, tk.float32), tokens(24, each, None, tk.float32)) for each in (device, "cpu")
    )
    assert_agree(found, expected)


def test_the_rows_are_those_of_dispatch_without_padding(device):
    moe, x = layer(device=device, dtype=tk.float32), tokens(300, device, dtype=tk.float32)
    routing = moe(x, return_routing=True)[1]
    packed = tk.ops.moe_gate_dispatch(x, routing.gates, moe.corr_bias, k=K, capacity=300, use_pad=False)
    assert all(np.array_equal(ours, theirs) for ours, theirs in zip(routing[2:6], packed[1:], strict=True))


def test_any_router_drops_what_dispatch_drops(device):
    plain, own = (layer(each, device, tk.float32, capacity_factor=0.5) for each in ("default", "mixtral"))
    found, expected = (each(tokens(302, device, dtype=tk.float32), return_routing=True)[1] for each in (own, plain))
    assert np.array_equal(found.scatter_index, expected.scatter_index) and (found.combine_weights == 0).any().item()


def test_the_routers_choose_as_their_papers_say():
    logits, bias = normal(12, EXPERTS, dtype=tk.float64), normal(EXPERTS, dtype=tk.float64) / 4
    x, given = tokens(12), tk.tensor(logits, device="cpu")
    scores = special.expit(logits)
    ranked = (scores + bias).reshape(12, 3, 2)
    is_worst = ranked.sum(2, keepdims=True) == ranked.sum(2, keepdims=True).min(1, keepdims=True)
    best = np.argsort(-np.where(is_worst, -np.inf, ranked).reshape(12, -1))[:, :3]
    choice, picked = (
        ROUTERS["deepseek"](x, given, 3, tk.tensor(bias, device="cpu")),
        np.take_along_axis(scores, best, 1),
    )
    assert np.array_equal(choice.expert_id, best)
    assert_close(choice.weights, 2.5 * picked / picked.sum(1, keepdims=True))
    assert_close(ROUTERS["mixtral"](x, given, K).loss, 0.1 * np.mean(special.logsumexp(logits, 1) ** 2))

    runs = special.softmax(logits, 1).reshape(4, 3, EXPERTS)
    taken = ROUTERS["expert choice"](x, given, K).expert_id.numpy().reshape(runs.shape)
    assert np.array_equal(taken, np.where(runs == runs.max(1, keepdims=True), np.arange(EXPERTS), -1))


def test_updating_the_bias_evens_the_load():
    moe, x = layer(), tokens(600) + 1

    @tk.to_static(cuda_graph=True)
    def step(x):
        routing = moe(x, return_routing=True)[1]
        moe.update_bias(routing, 0.004)
        return routing.expert_offset

    with tk.no_grad():
        loads = [np.diff(step(x).numpy(), prepend=0) for _ in range(150)]
    assert loads[0].max() > 1.5 * 200 and loads[-1].max() < 1.15 * 200


def on_mesh(plan, comm="local", **options):
    axes, strategy = PLANS[plan]
    mesh = tk.Mesh(axes, comm)
    return tk.parallelize(layer(**options), mesh, **strategy), mesh


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("plan", PLANS)
def test_sharding_changes_nothing(plan, router):
    options = {"router": router, "activation": "gelu" if router == "default" else "swiglu", "shared_hidden": 4}
    moe, mesh = on_mesh(plan, **options)
    for count, placed in (24, mesh), (24, None), (4, mesh), (4, None):
        assert_agree(results(moe, tokens(count, mesh=placed)), results(layer(**options), tokens(count)))


def exchanges(log):
    return [entry for entry in log.entries if entry.collective == "all_to_all"]


def bytes_routed_away(moe, x, devices):
    """For a mesh of the experts' axis alone."""
    expert_id = moe(x, return_routing=True)[1].expert_id.numpy().reshape(devices, -1)
    return (expert_id // -(-EXPERTS // devices) != np.arange(devices)[:, None]).sum() * WIDTH * 8


@pytest.mark.parametrize("wrap", [lambda moe: moe, tk.recompute, *MODES.values()], ids=["eager", "recompute", *MODES])
def test_the_ledger_counts_the_rows_that_travel(wrap, comm="local"):
    moe, mesh = on_mesh("uneven ep", comm)
    function = wrap(moe)
    for seed in range(4):
        with tk.ledger() as log:
            found = results(moe, tokens(mesh=mesh, seed=seed), function)
        assert_agree(found, results(layer(), tokens(seed=seed)))
        expected = bytes_routed_away(layer(), tokens(seed=seed), 4)
        assert [entry.total_bytes for entry in exchanges(log)] == [expected] * (6 if wrap is tk.recompute else 4)
    assert getattr(function, "trace_count", 1) == 1


def test_a_job_of_ranks():
    for wrap in lambda moe: moe, MODES["graph"]:
        test_the_ledger_counts_the_rows_that_travel(wrap, COMM)


@pytest.mark.parametrize("mode", MODES)
def test_a_trace_equals_eager(device, mode):
    def scenario(wrap):
        moe, mesh = on_mesh("ep", device=device, dtype=tk.float32)
        function = wrap(moe)
        return [
            each for seed in range(3) for each in results(moe, tokens(24, device, mesh, tk.float32, seed), function)
        ]

    assert_like_eager(scenario, MODES[mode])


def test_a_price_takes_the_routing_to_be_even():
    moe, mesh = on_mesh("ep", device="meta")
    price = tk.price(moe, tokens(device="meta", mesh=mesh))
    assert [entry.total_bytes for entry in exchanges(price.ledger)] == [24 * K * WIDTH * 8 // 2] * 2
    products = 3 * 2 * 24 * K * WIDTH * HIDDEN
    assert products < price.flops < 2 * products


@pytest.mark.parametrize("options", [{}, {"capacity_factor": 2.0}, {"shared_hidden": 4}], ids=str)
def test_tensor_parallelism_reduces_tokens_and_not_slots(options):
    mesh = tk.Mesh({"tp": 2})
    moe = tk.parallelize(layer(**options), mesh, tensor="tp")
    with tk.ledger() as log:
        results(moe, tokens(mesh=mesh), lambda x: moe(x.reshape(2, 12, WIDTH)).reshard([tk.Replicate()]))
    wide = [np.prod(entry.source.shape) for entry in log.entries if entry.source.shape[-1] == WIDTH]
    assert wide == [24 * WIDTH] * 2


def test_too_many_rows_for_one_device_are_an_error():
    moe, mesh = on_mesh("ep", max_imbalance=1.5)
    assert_agree(results(moe, tokens(mesh=mesh)), results(layer(), tokens()))
    moe.corr_bias.copy_(np.array([9.0, 9, 0, 0, 0, 0]))
    with pytest.raises(ValueError, match="max_imbalance: 48 rows go to one device's experts, which have room for 36"):
        moe(tokens(mesh=mesh))


@pytest.mark.parametrize(
    ("router", "error", "message"),
    [
        (lambda x, logits, k, bias: logits, TypeError, "router: it returned Tensor"),
        (lambda x, logits, k, bias: (logits, logits), TypeError, "router: expert_id: got dtype float"),
        (lambda x, logits, k, bias: (logits.argsort(), x), ValueError, "router: weights: got shape"),
        (lambda x, logits, k, bias: (logits.argsort() + 1, logits), IndexError, "expert_id: got 6 for token"),
        (tk.nn.TopK(expert_groups=4), ValueError, "expert_groups: got 4"),
        (tk.nn.ExpertChoice(groups=5), ValueError, "groups: got 5, wanted a divisor of the 24 tokens"),
        (tk.nn.TopK, TypeError, "router: got <class"),
    ],
)
def test_a_bad_router_is_named(router, error, message):
    with pytest.raises(error, match=message):
        tk.nn.MoE(WIDTH, HIDDEN, EXPERTS, K, None, device="cpu", router=router)(normal(24, WIDTH))


def test_a_nan_among_the_gates_reaches_its_token_alone():
    x = normal(24, WIDTH, dtype=tk.float64)
    x[5] = np.nan
    assert np.isnan(layer()(x).numpy()).any(1).tolist() == [token == 5 for token in range(24)]


def test_a_std_of_zero_gives_zeros():
    assert not any(each.numpy().any() for each in layer(shared_hidden=3, std=0).parameters())

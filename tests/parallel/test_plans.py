"""Plans on models that are not ours. `test_under_mpi.py` repeats the tests named `on_four` with real ranks."""

import copy
import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.models.families import DATA, RECORDED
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
    transformer,
)
from toolkit.parallel import Batch, Colwise, Expert, FullyShard, Place, Rowwise, Sequence, Vocabulary

GRID = tk.Mesh({"dp": 2, "tp": 2})
MEGATRON = {"blocks.*.up": Colwise("tp"), "blocks.*.down": Rowwise("tp")}
R, S = tk.Replicate(), tk.Shard


def spread_by(mesh, **strategy):
    return functools.partial(tk.parallelize, mesh=mesh, **strategy)


def test_two_linears_take_one_all_reduce_each_way():
    model, log = assert_equals_one_device(Net, spread_by(tk.Mesh({"tp": 2}), plan=MEGATRON), (X, Y))
    block = model.blocks[1]
    assert [each.placements for each in (*block.up.parameters(), *block.down.parameters())] == [
        [S(0)],
        [S(0)],
        [S(1)],
        [R],
    ]
    assert [(each.phase, each.collective) for each in log.entries] == [
        *[("forward", "all_reduce")] * 2,
        *[("backward", "all_reduce")] * 2,
    ]


def test_a_sequence_style_turns_the_all_reduce_into_its_two_halves():
    plan = {**MEGATRON, "blocks.*": Sequence("tp")}
    _, log = assert_equals_one_device(Net, spread_by(tk.Mesh({"tp": 2}), plan=plan), (X, Y))
    assert [each.collective for each in log.entries[:4]] == ["all_gather", "reduce_scatter"] * 2


@pytest.mark.parametrize(
    "strategy",
    [
        {"data": "dp", "plan": MEGATRON},
        {"sharded_parameters": "dp", "plan": {**MEGATRON, "blocks.*.norm": Sequence("tp")}},
        {
            "plan": [
                {"": Batch("dp"), "blocks": FullyShard("dp")},
                {"**.mix": Colwise("tp"), "last.weight": [S(1), S(0)]},
            ]
        },
    ],
)
@pytest.mark.parametrize("wrap", [lambda step: step, tk.to_static])
def test_a_users_model_on_four(strategy, wrap):
    step = wrap(lambda *given: plain_step(*given).detach())
    assert_equals_one_device(Net, spread_by(mesh_of_four(dp=2, tp=2), **strategy), (X, Y), step)


CHOICES = {
    "blocks.*.up": [Colwise, Rowwise, Vocabulary, FullyShard],
    "blocks.0.down": [Colwise, Rowwise, Sequence],
    "blocks.*.mix": [Colwise, Rowwise, Expert, FullyShard],
    "blocks.1": [Sequence, FullyShard, Batch],
    "{first,last}": [Colwise, Rowwise, Batch],
    "blocks.*.hidden": [lambda axis: {axis: S(2)}, lambda axis: {axis: tk.Partial()}],
    "blocks.*.norm.output": [lambda axis: Place({axis: S(0)})],
}


@settings(max_examples=15)
@given(
    st.lists(
        st.sampled_from([(path, style, axis) for path in CHOICES for style in CHOICES[path] for axis in "ab"]),
        max_size=5,
    )
)
def test_any_plans_one_after_another_equal_one_device(entries):
    def spread(model):
        for path, style, axis in entries:
            tk.parallelize(model, tk.Mesh({"a": 2, "b": 3}), plan={path: style(axis)})
        return model

    assert_equals_one_device(Net, spread, (X, Y))


def test_a_point_of_ones_own_reshards_and_gives_its_reason():
    plan = {**MEGATRON, "blocks.0.hidden": Place({"tp": R}, "I want to look at it")}
    _, log = assert_equals_one_device(Net, spread_by(GRID, plan=plan), (X, Y))
    assert (log.entries[0].op, log.entries[0].collective, log.entries[0].reason) == (
        "Block",
        "all_gather",
        "I want to look at it",
    )
    with pytest.raises(ValueError, match=r"wanted one of Block\.reshard_points"):
        Net().blocks[0].reshard_point("hiden", X)


def test_splits_that_the_user_made_on_other_axes_stay():
    layer = tk.nn.Linear(8, 8, bias=False)
    layer.weight = tk.shard(layer.weight, GRID, [R, S(0)], requires_grad=True)
    assert tk.parallelize(layer, GRID, data="dp").weight.placements == [R, S(0)]
    assert layer(np.ones((4, 8), np.float32)).placements == [S(0), S(1)]
    assert tk.parallelize(layer, GRID, sharded_parameters="dp").weight.placements == [S(1), S(0)]
    assert tk.parallelize(layer, GRID, data=("dp", "tp")).weight.placements == [R, R]


@pytest.mark.parametrize("order", [1, -1])
def test_calls_compose_in_any_order_and_from_submeshes(order):
    def specs(model):
        return [each.spec for each in model.parameters()]

    def in_turn(model):
        for mesh, strategy in [(GRID["tp"], {"tensor": "tp", "sequence": True}), (GRID, {"sharded_parameters": "dp"})][
            ::order
        ]:
            tk.parallelize(model, mesh, **strategy)
        return model

    at_once = spread_by(GRID, tensor="tp", sequence=True, sharded_parameters="dp")
    (first, log), (second, other) = (
        assert_equals_one_device(decoder, each, (IDS, LABELS)) for each in (in_turn, at_once)
    )
    assert specs(first) == specs(second)
    assert sent(log) == sent(other)


def test_a_preset_is_a_plan():
    keywords = {"data": "dp", "tensor": "tp", "vocabulary": "tp", "sequence": True}
    by_plan = lambda model: tk.parallelize(model, GRID, plan=tk.parallel.preset(model, **keywords))  # noqa: E731
    logs = [
        assert_equals_one_device(transformer, each, (IDS, LABELS))[1] for each in (by_plan, spread_by(GRID, **keywords))
    ]
    assert logs[0].entries == logs[1].entries


@pytest.mark.parametrize("family", RECORDED)
def test_each_family_ships_a_plan_that_costs_no_more_than_the_keywords(family):
    def build():
        return tk.models.from_config(DATA / family, **F64)

    expert = "dp" if build().config.experts else None
    by_plan = lambda model: tk.parallelize(model, GRID, plan=tk.models.family_plan(model, "tp", expert))  # noqa: E731
    by_keywords = spread_by(GRID, tensor="tp", vocabulary="tp", expert=expert)
    (first, log), (second, other) = (
        assert_equals_one_device(build, each, (IDS, LABELS)) for each in (by_plan, by_keywords)
    )
    assert [each.spec for each in first.parameters()] == [each.spec for each in second.parameters()]
    assert sent(log) <= sent(other)


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (
            {"blocks.*.upp": Colwise("tp")},
            ValueError,
            "matches no layer, tensor or reshard point; the nearest are 'blocks.*.up'",
        ),
        ({"blocks.*.{up,gate}": Colwise("tp")}, ValueError, "'blocks.*.gate' matches no"),
        ({"blocks.*": Colwise("tp")}, ValueError, "blocks.0 is a Block, but Colwise wants a Linear"),
        ({"first": Colwise("pp")}, ValueError, "mesh axis: got 'pp'"),
        ({"first": Colwise}, TypeError, "wanted a style such as"),
        ({"first": [R, S(0)]}, ValueError, "one of its tensors or reshard points"),
        ({"first.weight": [S(0)]}, ValueError, "one placement for each axis"),
        ({"first.bias": {"tp": S(1)}}, ValueError, "has shape (6,), so it cannot be Shard(1)"),
        ({"first.bias": {"tp": tk.Partial()}}, ValueError, "is stored"),
        ({"first": Colwise("tp"), "*.weight": {"tp": S(1)}}, ValueError, "would be both Shard(0) and Shard(1)"),
        ({3: Colwise("tp")}, TypeError, "wanted a path"),
        ("first", TypeError, "wanted a dict"),
    ],
)
def test_a_bad_plan_is_refused_and_leaves_the_model_alone(plan, error, message):
    model = Net()
    with pytest.raises(error, match=re.escape(message)):
        tk.parallelize(model, GRID, data="dp", plan=plan)
    assert model(X).mesh is None


@pytest.mark.parametrize("build", [Net, decoder, transformer])
def test_only_a_few_sharded_parameters_are_whole_at_a_time(build):
    model = tk.parallelize(build(layers=12), tk.Mesh({"dp": 2}), sharded_parameters="dp")
    batch = (X, Y) if build is Net else (IDS, LABELS)
    program = tk.to_static(lambda: plain_step(model, *batch).detach()).trace().forward
    whole, most = set(), 0
    for step, dead in zip(program.steps, program.last_uses(()), strict=True):
        whole |= {step.outputs[0].name} if "gathered for use" in step.reason else set()
        most, whole = max(most, len(whole)), whole - set(dead)
    assert 0 < most <= 1.5 * len(model.blocks[0].parameters())


def test_backward_refuses_a_sharded_parameter_that_has_changed():
    model = tk.parallelize(Net(), GRID, sharded_parameters="dp")
    loss = model.loss(X, Y)
    with tk.no_grad():
        model.last.weight *= 2
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_a_copy_and_a_conversion_keep_the_plan():
    model = tk.parallelize(Net(), GRID, sharded_parameters="dp", plan=MEGATRON)

    def collectives(model):
        with tk.ledger() as log:
            plain_step(model, X, Y)
        return log.entries

    assert (
        collectives(copy.deepcopy(model))
        == collectives(copy.deepcopy(model).to(tk.float32).to(tk.float64))
        == collectives(model)
    )


@pytest.mark.parametrize("strategy", [{"data": "dp"}, {"sharded_parameters": "dp"}])
@pytest.mark.parametrize("ending", ["backward", "reading", "traced", "traced model"])
def test_microbatches_are_reduced_once_on_four(strategy, ending):
    def in_parts(model, x, y):
        forward = tk.to_static(model.loss) if ending == "traced model" else model.loss

        def one(x, y):
            (loss := forward(x, y) / 4).backward()
            return loss.detach()

        one = tk.to_static(one) if ending == "traced" else one
        parts = list(zip(np.split(x, 4), np.split(y, 4), strict=True))
        with tk.parallel.no_sync():
            total = sum(one(*part) for part in parts[: 4 if ending == "reading" else 3])
        if ending != "reading":
            return total + one(*parts[3])
        assert model.first.bias.grad.spec == model.first.bias.spec
        tk.nn.SGD(model.parameters(), lr=0).step()
        return total

    spread = spread_by(mesh_of_four(dp=2, tp=2), plan=MEGATRON, **strategy)
    once, parts = (assert_equals_one_device(Net, spread, (X, Y), step)[1] for step in (plain_step, in_parts))
    assert sent(parts, op="grad") == sent(once, op="grad") > 0


def test_sixteen_bit_microbatches_add_up_in_float32_and_travel_in_sixteen():
    layer = tk.parallelize(
        tk.nn.Linear(1, 1, bias=False, dtype=tk.bfloat16, device="cpu"), tk.Mesh({"dp": 2}), data="dp"
    )
    with tk.ledger() as log, tk.parallel.no_sync():
        for value in [256] + [1] * 8:  # in bfloat16, 256 + 1 is 256
            layer(np.full((2, 1), value, tk.bfloat16)).backward(np.ones((2, 1), tk.bfloat16))
        assert not log.entries
        assert layer.weight.grad.item() == 2 * 264
    assert sent(log, op="grad") == 2 * 2


def test_reductions_start_in_buckets_while_backward_goes_on():
    model = tk.parallelize(Net(layers=12), GRID, data="dp")
    steps = tk.to_static(lambda: plain_step(model, X, Y).detach()).trace().forward.steps
    reductions = [index for index, step in enumerate(steps) if step.collective and step.phase == "backward"]
    assert len(reductions) == len(model.parameters())
    assert 8 <= len({steps[index].bucket for index in reductions}) <= 17
    products = [index for index, step in enumerate(steps) if "matmul" in step.op and step.phase == "backward"]
    assert sum(index > reductions[0] for index in products) > 0.8 * len(products)


def test_a_submesh_holds_a_model_and_meets_the_whole_mesh_on_four():
    mesh = mesh_of_four(dp=2, tp=2)

    def step(model, x, y):
        return plain_step(model, tk.shard(x, mesh, [S(0), R], "cpu"), y)

    model, _ = assert_equals_one_device(Net, spread_by(mesh["tp"], plan=MEGATRON), (X, Y), step)
    assert model.first.weight.mesh == mesh["tp"] != tk.Mesh({"tp": 2})
    assert (mesh["dp", "tp"], mesh["tp", "dp"].shape, mesh["tp"].size) == (mesh, (2, 2), 2)
    with pytest.raises(KeyError, match="wanted distinct names"):
        mesh["pp"]


@pytest.mark.parametrize("method", ["ring", "ulysses"])
@pytest.mark.parametrize(
    "build",
    [
        functools.partial(decoder, layers=2, attention_dropout=0.2),
        functools.partial(decoder, layers=2, residual_dropout=0.2, window=3, positions="learned"),
        functools.partial(decoder, layers=1, experts=4, recompute=True, positions="learned"),
        functools.partial(transformer, layers=2),
        functools.partial(transformer, layers=1, dropout=0.2),
    ],
)
def test_context_parallel_models_on_four(build, method):
    spread = spread_by(mesh_of_four(cp=2, tp=2), context="cp", tensor="tp", sequence=True, context_method=method)
    _, log = assert_equals_one_device(build, spread, (IDS, LABELS))
    assert sent(log, "ppermute" if method == "ring" else "all_to_all", mesh_axis="cp")


def test_a_models_ring_sends_keys_and_values_and_nothing_else():
    packing = {"segment_ids": np.tile(np.arange(8) // 3, (8, 1)), "positions": np.tile(np.arange(8) % 3, (8, 1))}
    _, log = assert_equals_one_device(decoder, spread_by(tk.Mesh({"cp": 4}), context="cp"), (IDS, LABELS), **packing)
    forward = sum(each.total_bytes for each in log.entries if each.phase == "forward" and each.source.ndim > 2)
    assert forward == 4 * 2 * (8 * 8 * 2 * 4) * 8 * (4 - 1)


def test_a_ring_goes_round_a_users_attention():
    class Mixer(tk.nn.Module):
        def __init__(self):
            self.qkv = tk.nn.Linear(6, 18, **F64)

        def forward(self, x):
            q, k, v = (each.reshape(*x.shape[:2], 2, 3) for each in self.qkv(x).split(6, -1))
            return tk.ops.attention(q, k, v, causal=True).reshape(x.shape)

        loss = Net.loss

    _, log = assert_equals_one_device(Mixer, spread_by(tk.Mesh({"cp": 2}), context="cp"), (X, Y))
    assert sent(log, "ppermute") and not sent(log, "all_gather")


def test_an_optimizer_trains_sharded_parameters_alike():
    def trained(model):
        optimizer = tk.nn.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            loss = plain_step(model, X, Y)
            tk.nn.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return results(model, loss)

    assert_same(
        trained(tk.parallelize(seeded(Net), GRID, sharded_parameters="dp", plan=MEGATRON)), trained(seeded(Net))
    )


def test_dropless_experts_share_their_work_under_context_parallelism():
    spread = spread_by(tk.Mesh({"ep": 2, "cp": 2}), expert="ep", context="cp")
    _, log = assert_equals_one_device(lambda: decoder(layers=1, experts=4, shared_hidden=4), spread, (IDS, LABELS))
    assert not [
        each for each in log.entries if each.collective == "all_gather" and each.source.ndim == 3 and each.op != "grad"
    ]


def test_a_point_takes_the_first_of_a_tuple_and_refuses_a_dict():
    class Pair(tk.nn.Module):
        def forward(self, x):
            return x

    layer, x = tk.parallelize(Pair(), GRID, plan={"output": {"dp": S(0)}}), tk.tensor(X, device="cpu")
    assert [each.placements for each in layer((x, x))] == [[S(0), R], []]
    with pytest.raises(TypeError, match="the plan places a dict"):
        layer({"x": x})


def test_a_batch_that_cannot_be_split_is_warned_of_and_a_weight_is_split_as_its_layer():
    model = tk.nn.Sequential(lambda batch: batch["x"], tk.nn.Linear(6, 4, **F64))
    tk.parallelize(model, GRID, data="dp", plan={"1.weight": Colwise("tp")})
    assert model[1].weight.placements == [R, S(0)]
    with pytest.warns(UserWarning, match="first argument is a dict, which is not split"):
        model({"x": X})

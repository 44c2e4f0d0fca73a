import dataclasses

import numpy as np
import pytest

import toolkit as tk
from tests.parallel.equal import Net, X, Y, assert_same, plain_step, results, seeded
from tests.planner.test_training import PUBLISHED

SMALL = tk.nn.TransformerConfig(vocabulary=512, context=128, width=256, layers=2, heads=4)


def test_plans_are_ranked_and_each_says_why_it_is_behind():
    plans = tk.compare_plans(SMALL, 4, batch=8)
    times = [plan.price.estimated_seconds for plan in plans]
    assert times == sorted(times) and "estimated step on a100" in repr(plans)
    assert {axis for plan in plans for axis in plan.mesh.axis_names} == {"pp", "dp", "cp", "tp"}
    assert {"data", "sharded_parameters"} <= {name for plan in plans for name in plan.strategy}
    assert not plans[0].why and all(plan.why and plan.why in repr(plans) for plan in plans[1:])
    assert "bubble" in next(plan for plan in plans if plan.mesh.shape == (2, 2) and "pipeline" in plan.strategy).why

    last, model = plans[-1], tk.nn.Transformer(SMALL, tk.bfloat16, "meta")
    last.apply(model)
    again = tk.price_training(model, 8, 128, last.microbatches, reduce_each=last.reduce_each)
    assert again.estimated_seconds == times[-1] and plans.explain(again) == last.why


def test_less_memory_brings_microbatches_recomputation_or_sharding():
    roomy = tk.compare_plans(SMALL, 2, batch=512, priced=2)[0]
    limit = roomy.price.memory_per_device / 8
    tight = tk.compare_plans(SMALL, 2, batch=512, hardware=tk.Hardware(memory=limit), priced=2)[0]
    assert tight.price.memory_per_device <= limit and tight.microbatches > roomy.microbatches
    hopeless = tk.compare_plans(SMALL, 2, batch=512, hardware=tk.Hardware(memory=1e6), priced=2)
    assert not hopeless and "that do not fit in 1 MB" in repr(hopeless) and "of state" in hopeless.left_out[0].why


def test_the_ranking_follows_the_workload():
    wide = dataclasses.replace(SMALL, width=4096, heads=32, layers=1)
    assert "tensor" in tk.compare_plans(wide, 2, batch=2, length=16, priced=4)[0].strategy
    assert "tensor" not in tk.compare_plans(wide, 2, batch=4096, priced=4)[0].strategy
    long = tk.models.DecoderConfig(width=1024, heads=8, kv_heads=1, layers=2)
    assert "context" in tk.compare_plans(long, 8, batch=1, length=2**16, priced=2)[0].strategy


@pytest.mark.slow
def test_the_guess_finds_what_pricing_everything_finds():
    config = tk.models.DecoderConfig(vocabulary=32000, context=2048, width=4096, heads=32, kv_heads=8, layers=4)
    few, many = (tk.compare_plans(config, 16, batch=32, priced=count) for count in (4, 24))
    assert few[0].price.estimated_seconds <= 1.02 * many[0].price.estimated_seconds


def test_experts_and_one_device_are_among_the_plans():
    config = dataclasses.replace(SMALL, layers=1, experts=2, groups="per_shard")
    assert {"expert": "ep"} in [plan.strategy for plan in tk.compare_plans(config, 2, batch=2)]
    assert [plan.price.bytes_per_device for plan in tk.compare_plans(config, 1, batch=2)] == [0]


def test_it_says_when_groups_is_the_cause():
    config = tk.nn.TransformerConfig(
        vocabulary=32000, context=2048, width=2048, heads=16, layers=2, experts=16, hidden=1024
    )
    plans, free = (
        tk.compare_plans(dataclasses.replace(config, groups=each), 16, batch=32, priced=2) for each in (1, "per_shard")
    )
    assert plans[0].price.bytes_per_device == free[0].price.bytes_per_device
    assert plans[0].groups > 1 and f"groups={plans[0].groups}" in repr(plans) and free[0].groups is None
    (as_it_is,) = (plan for plan in [*plans, *plans.left_out] if plan.groups is None)
    assert "`groups`" in as_it_is.why and as_it_is.price.estimated_seconds > 2 * plans[0].price.estimated_seconds


def test_every_plan_for_a_model_of_ones_own_runs_and_equals_one_device():
    model = seeded(Net)
    plans = tk.compare_plans(model, 4, batch=8, inputs=(X, Y))
    assert {name for plan in plans for name in plan.strategy} == {"pipeline", "data", "sharded_parameters", "plan"}
    wanted = results(model, plain_step(model, X, Y))
    for plan in [*plans, dataclasses.replace(plans[0], recompute=True, microbatches=2)]:
        other = seeded(Net)
        assert_same(results(other, plan.apply(other)(X, Y)), wanted)


def test_two_linears():
    model = tk.nn.Sequential(
        tk.nn.Linear(4096, 16384, device="meta"), tk.relu, tk.nn.Linear(16384, 4096, device="meta")
    )
    assert tk.compare_plans(model, 4, batch=4, length=8)[0].mesh == tk.Mesh({"tp": 4})
    assert np.prod(model[0].weight.spec.region(0)[1]) == model[0].weight.size


@pytest.mark.slow
def test_megatrons_plan_for_76_billion_is_within_a_tenth_of_the_best_without_sharding():
    run = PUBLISHED["RUNS"]["megatron"][3]
    plans = tk.compare_plans(PUBLISHED["megatron_config"](run), 1024, batch=run["batch"], dtype=tk.float16)
    best = next(plan for plan in plans if "sharded_parameters" not in plan.strategy)
    assert 0.9 < PUBLISHED["megatron"](run)[1].estimated_seconds / best.price.estimated_seconds <= 1.1


def test_an_axis_that_the_model_cannot_use_is_left_out_with_the_reason():
    class Masked(tk.nn.Module):
        def __init__(self):
            self.up = tk.nn.Linear(8, 8, device="meta")

        def forward(self, x):
            q = self.up(x).unsqueeze(2)
            return tk.ops.attention(q, q, q, mask=np.tri(16, dtype=bool))

    plans = tk.compare_plans(Masked(), 4, batch=8, length=16)
    assert {plan.mesh.axis_names for plan in plans} == {("dp",)}
    assert "No plan uses cp: mask: ring attention takes none" in repr(plans)

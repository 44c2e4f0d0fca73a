"""`price_training`: its counts are a real step's, and its times those of published runs."""

import collections
import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import toolkit as tk
from tests.parallel.equal import Net, X, Y

PUBLISHED = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "published.py"))
CONFIG = tk.models.DecoderConfig(vocabulary=256, context=256, width=512, heads=4, layers=8)
FREE_LINKS = tk.Hardware(node_bandwidth=1e20, network_bandwidth=1e20, latency=0)


def spread(axes, config=CONFIG, **strategy):
    return tk.parallelize(tk.models.Decoder(config, tk.bfloat16, "meta"), tk.Mesh(axes), **strategy)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run, id=run["name"], marks=[pytest.mark.slow] * (run["pipeline"] > 4))
        for run in PUBLISHED["RUNS"]["megatron"]
    ],
)
def test_megatrons_runs_are_within_15_percent_and_fit(run):
    seconds, price = PUBLISHED["megatron"](run)
    assert abs(price.estimated_seconds / seconds - 1) <= 0.15
    assert price.fits


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_its_counts_are_those_of_the_whole_step_traced(schedule):
    model = spread({"pp": 2, "dp": 2, "tp": 2}, pipeline="pp", sharded_parameters="dp", tensor="tp")
    price = tk.price_training(model, 8, 256, 4, schedule=schedule)
    assert model.blocks[-1].attention.out.weight.mesh.chunk == 1
    pipeline, optimizer = tk.parallel.Pipeline(model, 4, schedule), tk.nn.AdamW(model.parameters())
    traced = tk.price(lambda ids: (pipeline(ids, ids), optimizer.step()), np.zeros((8, 256), np.int32))
    assert collections.Counter(price.ledger.entries) == collections.Counter(traced.ledger.entries) != {}
    assert price.flops == pytest.approx(traced.flops, rel=0.01)
    assert price.state_bytes == pytest.approx(traced.state_bytes, rel=0.001)
    assert price.working_bytes == pytest.approx(traced.working_bytes, rel=0.1)
    assert price.estimated_seconds == pytest.approx(traced.estimated_seconds, rel=0.1)


@pytest.mark.parametrize(("schedule", "bubble"), [("gpipe", 3 / 8), ("1f1b", 3 / 8), ("interleaved", 3 / 16)])
def test_the_bubble_is_the_formulas(schedule, bubble):
    layers = [tk.nn.Linear(4096, 4096, dtype=tk.bfloat16, device="meta") for _ in range(64)]
    model = tk.parallelize(tk.nn.Sequential(*layers), tk.Mesh({"pp": 4}), pipeline="pp")
    price = tk.price_training(model, 8, 2**16, 8, FREE_LINKS, schedule=schedule)
    assert price.waiting_seconds["idle"] / price.estimated_compute_seconds == pytest.approx(bubble, abs=0.02)
    assert (
        tk.price_training(model, 8, 2**16, 8, FREE_LINKS, schedule="zero_bubble").waiting_seconds["idle"]
        < price.waiting_seconds["idle"]
    )


def test_memory_follows_the_activations_in_flight_and_counts_master_weights():
    model = spread({"pp": 4}, pipeline="pp")
    gpipe, alternating = (
        [tk.price_training(model, 4 * m, 256, m, schedule=name) for m in (4, 8, 16)] for name in ("gpipe", "1f1b")
    )
    first, second = np.diff([each.working_bytes for each in gpipe])
    assert second == 2 * first > 0
    assert len({each.working_bytes for each in alternating}) == 1
    on_first = sum(each.size for each in model.parameters() if each.mesh.chunk == 0)
    assert alternating[0].state_bytes == pytest.approx((2 + 3 * 4) * on_first, rel=1e-3)


def test_the_slowest_stage_sets_the_pace():
    even, uneven = (spread({"pp": 2}, plan={"blocks": tk.parallel.Stages("pp", sizes)}) for sizes in ([4, 4], [6, 2]))
    first, second = (tk.price_training(each, 512, 256, 64, FREE_LINKS).estimated_seconds for each in (even, uneven))
    assert second / first == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("strategy", ["data", "sharded_parameters"])
def test_reductions_and_gathers_hide_behind_kernels_and_tensor_parallelism_does_not(strategy):
    price = tk.price_training(spread({"dp": 4, "tp": 2}, tensor="tp", **{strategy: "dp"}), 512, 256)
    busy = collections.Counter()
    for span in price.timeline.spans():
        busy[span.stream] += span.end - span.start
    assert price.waiting_seconds["dp"] < 0.15 * busy["dp"]
    assert price.waiting_seconds["tp"] == pytest.approx(busy["tp"])
    assert price.estimated_seconds == pytest.approx(busy["compute"] + sum(price.waiting_seconds.values()))


def test_a_model_of_ones_own_is_priced_and_left_alone():
    model = tk.parallelize(Net(), tk.Mesh({"dp": 2}), data="dp").eval()
    price = tk.price_training(model, 64, inputs=(X, Y), microbatches=2)
    products = 2 * 64 * 4 * (6 * 6 * 2 + 2 * (6 * 10 * 2 + 6 * 6))
    assert 2.8 * products < price.flops < 4 * products
    assert not model.training and all(each.grad is None and each.device == "cpu" for each in model.parameters())
    assert tk.price_training(model, 64, 4).flops == pytest.approx(price.flops, rel=0.1)
    with pytest.raises(ValueError, match="batch: got 7, wanted a multiple of microbatches = 2"):
        tk.price_training(model, 7, 4, 2)


def test_the_chrome_trace_has_a_process_for_each_stage_and_no_crossing_slices(tmp_path):
    price = tk.price_training(spread({"pp": 2, "dp": 2}, pipeline="pp", data="dp"), 16, 256, 4)
    price.timeline.save_chrome_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    threads = {(each["pid"], each["args"]["name"]): each["tid"] for each in events if each["name"] == "thread_name"}
    assert threads.keys() == {(stage, name) for stage in (0, 1) for name in ("passes", "compute", "pp", "dp")}
    slices = [each for each in events if each["ph"] == "X"]
    assert [each["name"] for each in slices if each["tid"] == threads[1, "passes"]] == [
        *["F0", "B0", "F1", "B1", "F2", "B2", "F3", "B3"],
        "update",
    ]
    assert max(each["ts"] + each["dur"] for each in slices) == pytest.approx(price.estimated_seconds * 1e6)
    for thread in threads.values():
        own = sorted((each["ts"], each["ts"] + each["dur"]) for each in slices if each["tid"] == thread)
        assert all(later[0] >= earlier[1] - 1e-6 for earlier, later in itertools.pairwise(own))

"""How the tuner compares results, and ranks times."""

import numpy as np
import pytest

import toolkit as tk
from tests.support import FLOATS, normal
from toolkit.devices import get_device
from toolkit.tuning.comparing import change, disagreement
from toolkit.tuning.findings import Findings, Timing
from toolkit.tuning.timing import LEGACY_STREAM, Stopwatch, Work


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_another_order_of_summing_passes_and_a_lost_term_does_not(dtype):
    a, b = (
        normal(*shape, dtype=dtype).astype(np.promote_types(dtype, np.float32)) for shape in ((64, 4096), (4096, 72))
    )
    right, backwards = (a @ b).astype(dtype), (a[:, 2000:] @ b[2000:] + a[:, :2000] @ b[:2000]).astype(dtype)
    assert disagreement([backwards], [right], dtype) is None
    assert disagreement([(a[:, 1:] @ b[1:]).astype(dtype)], [right], dtype)
    for bad in 0, np.nan, np.inf:
        (spoilt := backwards.copy())[63, np.argmax(right[63])] = bad
        assert "in 1 of the 4,608 elements of result 1; [63, " in disagreement([right, spoilt], [right, right], dtype)


def test_special_values():
    values = np.array([1, -np.inf, 0], np.float32)
    assert disagreement([values * np.float32(1.000001)], [values], tk.float32) is None
    assert disagreement([np.abs(values)], [values], tk.float32)
    assert disagreement([values + 1], [values], tk.float32)  # an infinity does not widen its row's tolerance
    assert disagreement([np.float32([np.nan])], [np.float32([np.nan])], tk.float32)
    assert disagreement([np.array(10**9)], [np.array(10**9 + 1)], tk.float32)
    assert change([values], [values.copy()]) is None and change([np.float32(0)], [np.float32(-0.0)])


def test_rankings():
    found = Findings("family", "default", ["a", "b", "close", "failed", "partial"], failures={"failed": "it hung"})
    found.timings = [
        Timing("large", "first", 0, {"default": 4, "a": 1, "b": 3, "close": 3.99, "failed": 1, "partial": 1}),
        Timing("large", "second", 0, {"default": 40, "a": 44, "b": 10, "close": 39.9}),
        Timing("small", "third", 0, {"default": 1, "a": 2}),
    ]
    assert found.rankings() == {"large": ["b", "a"], "small": []}
    found.is_tested = False
    assert found.rankings() == {"large": [], "small": []}


def test_runners_take_turns_behind_a_delay_and_leave_no_events(gpu):
    device, order = get_device("cuda"), []
    stopwatch, array = Stopwatch(device, rounds=2), device.empty((4,), tk.float32)

    def work(name):
        order.append((name, "wait_for_host" in gpu.launches[-1].module.program.kernel.name))
        device.fill(array, 0)

    seconds = stopwatch.race({"ours": Work(lambda: work("ours")), "peer": Work(lambda: work("peer"), LEGACY_STREAM)})
    assert [name for name, is_delayed in order[4:] if is_delayed] == ["ours", "peer"] * 2
    assert list(seconds) == ["ours", "peer"] and min(seconds.values()) > 0
    assert gpu.events == {}

"""Schedules against the published formulas, for p stages, m microbatches and v chunks."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit.parallel import Action, Schedule, schedule


@given(st.integers(1, 8), st.integers(1, 20))
def test_gpipe_and_1f1b(p, m):
    gpipe, alternating = schedule("gpipe", p, m), schedule("1f1b", p, m)
    assert gpipe.bubble == alternating.bubble == pytest.approx((p - 1) / m)
    assert gpipe.in_flight == [m] * p
    assert alternating.in_flight == [min(p - stage, m) for stage in range(p)]


@given(st.integers(1, 6), st.integers(1, 4), st.integers(2, 4))
def test_interleaving_divides_the_bubble_by_the_chunks(p, rounds, v):
    assert schedule("interleaved", p, p * rounds, v).bubble == pytest.approx((p - 1) / (v * p * rounds))


def test_any_number_of_microbatches_can_be_interleaved():
    for p, m, v in ((p, m, v) for p in range(1, 7) for m in range(1, 20) for v in (2, 3)):
        assert schedule("interleaved", p, m, v).bubble <= (p - 1) / m + 1e-9


@given(st.integers(1, 8), st.integers(0, 12))
def test_zero_bubble_leaves_a_third_in_the_memory_of_1f1b(p, more):
    found = schedule("zero_bubble", p, p + more)
    assert found.bubble == pytest.approx((p - 1) / (3 * (p + more)))
    assert max(found.in_flight) == p


def test_a_schedule_is_data():
    written = Schedule(["F0 F1 B0 B1", [("F", 0), Action("B", 0), "F1", "B1"]])
    assert written.stages == schedule("1f1b", 2, 2).stages
    named = schedule("interleaved", 2, 4)
    assert Schedule(line.split(":")[1] for line in repr(named).splitlines()[1:]).stages == named.stages


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (
            ["F0 B0 F1 B1", "F0 F1 B0 B1"],
            "deadlock: stage 0's B0 waits for stage 1's B0; stage 1's F1 waits for stage 0's F1",
        ),
        (["B0 F0"], "deadlock: stage 0's B0 waits for stage 0's F0"),
        (["F0 W0 B0"], "deadlock"),
        (["F0 B0", "F0"], "stage 1 lacks B0"),
        (["F0 B0 W0", "F0 B0"], "stage 1 lacks W0"),
        (["F0 F0 B0"], "stage 0 has F0 twice"),
        (["F0 X0"], "got the action 'X0'"),
        ([""], "no actions"),
    ],
)
def test_a_bad_schedule_is_refused_before_it_runs(stages, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Schedule(stages)

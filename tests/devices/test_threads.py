import numpy as np
import pytest

from toolkit.devices import threads


@pytest.mark.parametrize("thread_count", [2, 3, 8])
def test_every_task_runs_once_in_ranges_that_are_not_empty(monkeypatch, thread_count):
    monkeypatch.setattr(threads, "THREADS", thread_count)
    generator = np.random.default_rng(0)
    for count, cost in zip(generator.integers(0, 300, 100), 10 ** generator.uniform(4, 10, 100), strict=True):
        ranges = []
        threads.run_in_parallel(lambda start, stop, seen: seen.append(range(start, stop)), count, (ranges,), int(cost))
        assert all(ranges)
        assert sorted(task for each in ranges for task in each) == list(range(count))


def test_an_error_in_any_range_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)

    def fail_at_the_end(start, stop):
        if stop == 100:
            raise MemoryError("the last range")

    with pytest.raises(MemoryError, match="the last range"):
        threads.run_in_parallel(fail_at_the_end, 100, (), 10**9)

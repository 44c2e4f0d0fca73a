"""What the checks do about a function that uses `shard_map`, and so has a mesh of its own."""

from __future__ import annotations

from toolkit.checks.report import Counterexample, Report
from toolkit.checks.subject import Subject
from toolkit.core.tape import setting
from toolkit.parallel.per_shard import MissingSumError, on_one_device
from toolkit.sharding import Mesh


def _output_shapes(subject: Subject) -> list[tuple[int, ...]]:
    with subject.running():
        return [each.shape for each in subject.forward(subject.leaves(subject.examples)).values()]


def missing_sum(subject: Subject) -> Report | None:
    """The failure, if a result that is declared replicated differs between devices."""
    try:
        if subject.op is None:
            _output_shapes(subject)
    except MissingSumError as error:
        return Report(f"{subject.name} lacks a sum over devices.", 1, Counterexample(str(error), subject.examples))
    except Exception:  # the check meets it again, and knows what to make of it
        pass
    return None


def runs_on_one_device(subject: Subject) -> bool:
    """False of per-shard code that needs its mesh's sizes, as a `ppermute` with fixed positions does."""
    replaced: list[Mesh] = []
    try:
        with setting(on_one_device, replaced):
            shapes = _output_shapes(subject) if subject.op is None else []
        return not replaced or shapes == _output_shapes(subject)
    except Exception:
        return not replaced

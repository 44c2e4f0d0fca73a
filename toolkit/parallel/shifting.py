"""Gives a microbatch the random bits that it would have had as part of the whole batch.

Bits are keyed by global position, so all microbatches share one key, and each is told where its rows lie.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Container

from toolkit.core.context import Context
from toolkit.core.planning import Plan, Run
from toolkit.program.program import Step, present


def is_random(step: Step, keys: Container[str]) -> bool:
    reads_key = any(each.name in keys for each in present(step.inputs))
    return step.plan is not None and reads_key and not all(each.name in keys for each in present(step.outputs))


def shifted(step: Step, keys: Container[str], microbatch: int, microbatches: int) -> Plan:
    """The op's first tensor is taken to have the batch first, and so is any other that is as long."""
    plan: Plan = step.plan
    named = zip(plan.op.arguments, (*step.inputs, *step.outputs), strict=True)
    lengths = {name: each.shape[0] for name, each in named if each and each.shape and each.name not in keys}
    rows = next(iter(lengths.values()), 0)

    def moved(context: Context) -> Context:
        context = copy.copy(context)
        context._offsets, context._shapes = dict(context._offsets), dict(context._shapes)
        for name in (name for name, length in lengths.items() if length == rows):
            context._offsets[name] = (context._offsets[name][0] + microbatch * rows, *context._offsets[name][1:])
            context._shapes[name] = (microbatches * rows, *context._shapes[name][1:])
        return context

    runs = (Run(run.piece_index, moved(run.context), run.outputs, run.has_work) for run in plan.runs)
    return dataclasses.replace(plan, runs=tuple(runs))

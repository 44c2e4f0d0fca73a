"""One call of an in-place op for many sets of tensors, like PyTorch's `_foreach` functions."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

from toolkit.core.context import Context
from toolkit.core.op import Op
from toolkit.core.planning import ask_rule
from toolkit.core.tensor import Tensor


def foreach(op: Op, calls: Sequence[Sequence[Tensor | None]], **attrs: Any) -> None:
    """``op(*inputs, **attrs)`` for each of `calls`, whose written tensors differ and are split over the same mesh axes.

    The op's CUDA launcher takes all the sets at once.
    """
    repeated = op if len(calls) == 1 else _repeated(op, len(calls))
    repeated(*[value for inputs in calls for value in inputs], **attrs)


@functools.lru_cache(maxsize=64)
def _repeated(op: Op, count: int) -> Op:
    """An op whose inputs are `count` sets of those of `op`."""
    width = len(op.inputs)

    def sets(values: Sequence[Any]) -> list[Sequence[Any]]:
        return [values[first : first + width] for first in range(0, count * width, width)]

    def numbered(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"{name}_{number}" for number in range(count) for name in names)

    def infer(*types: Any, **attrs: Any) -> tuple[()]:
        for each in sets(types) if op.infer else ():
            op.infer(*each, **attrs)  # type: ignore[misc]
        return ()

    def rule(*specs: Any, **attrs: Any) -> tuple[list[Any], list[Any]]:
        return [spec for each in sets(specs) for spec in ask_rule(op, op.rule, each, [], attrs).inputs], []

    def flops(*types: Any, **attrs: Any) -> int:
        return sum(op.count_flops(each, (), attrs) for each in sets(types))

    def launch_each(ctx: Context, *arrays: Any, **attrs: Any) -> None:
        launcher = op.launcher("cpu")
        for each in sets(arrays):
            if each[op.written_positions[0]].size:
                launcher(ctx, *each, **attrs)

    many = copy.copy(op)  # a new Op would be registered, as a user's
    many.name = f"foreach_{op.name}"
    many.inputs = many.arguments = numbered(op.inputs)
    many.mutates, many.integer_inputs = numbered(op.mutates), numbered(op.integer_inputs)
    many.written_positions = tuple(each[at] for each in sets(range(count * width)) for at in op.written_positions)
    many.infer, many.rule, many.flops = infer, rule, flops
    many.plans, many._launchers = {}, op._launchers | {"cpu": launch_each}
    return many

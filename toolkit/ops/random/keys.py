"""Draws the keys of many random ops in one launch, where each would take two of its own."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

from toolkit.core.apply import apply
from toolkit.core.op import Op
from toolkit.core.random import KeysAhead, drawing, key_source, next_key, random_key_op, state_of
from toolkit.core.tape import setting


def _draw_on_cpu(ctx: Any, state: Any, increment: Any, *keys: Any) -> None:
    for key in keys:
        random_key_op.launcher("cpu")(ctx, state, increment, key)


@functools.lru_cache(maxsize=64)
def _op_for(count: int) -> Op:
    many = copy.copy(random_key_op)  # a new Op would be registered, as a user's
    many.name, many.outputs = "random_keys", tuple(f"key_{number}" for number in range(count))
    many.arguments, many.rule, many.plans = many.inputs + many.outputs, None, {}
    many._launchers = {"cpu": _draw_on_cpu, "cuda": "toolkit.ops.random.cuda_keys:draw"}
    return many


def keys_drawn_ahead(device: str, count: int) -> contextlib.AbstractContextManager[None]:
    """A block that will draw at least `count` keys. It gets the same ones as it would otherwise."""
    if count < 2 or key_source.get() is not next_key:
        return contextlib.nullcontext()
    with drawing:
        return setting(key_source, KeysAhead(device, apply(_op_for(count), state_of(device), {})))

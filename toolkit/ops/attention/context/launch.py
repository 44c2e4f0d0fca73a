"""A ring step on any device: cut out each block of queries and keys, and run that device's attention launcher on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from toolkit.core.context import Context
from toolkit.core.op import Launcher
from toolkit.devices.arrays import Array, window
from toolkit.dtypes import boolean
from toolkit.ops.attention.context.layout import Chunk, Ring

KEYS_PER_DRAW = 8
"""Dropout draws the bits of this many keys at once, and the kernels want a block's keys to start at such a draw."""


class _Positioned:
    """The Context of one block. It says where the queries lie in the sequence, by which dropout's bits are keyed."""

    def __init__(self, ctx: Context, first_query: int, length: int) -> None:
        self._ctx, self._first_query, self._length = ctx, first_query, length

    def offset(self, name: str) -> tuple[int, ...]:
        batch, _, *rest = self._ctx.offset(name)
        return batch, self._first_query, *rest

    def global_shape(self, name: str) -> tuple[int, ...]:
        batch, _, *rest = self._ctx.global_shape(name)
        return batch, self._length, *rest

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


class _Block(NamedTuple):
    queries: Chunk
    keys: Chunk
    lead: int
    """Masked keys before the real ones, back to the start of a draw."""
    context: Any
    inputs: list[Array]
    attrs: dict[str, Any]


def _rows(ctx: Context, array: Array, first: int, count: int, axis: int = 1, lead: int = 0) -> Array:
    """Some rows as a contiguous array, after `lead` rows of zeros."""
    if array is None or (count, lead) == (array.shape[axis], 0):
        return array

    def along(size: int, others: Sequence[int]) -> tuple[int, ...]:
        return *others[:axis], size, *others[axis + 1 :]

    corner, shape = [0] * array.ndim, along(count, array.shape)
    found = (ctx.zeros if lead else ctx.empty)(along(lead + count, shape), array.dtype)
    ctx.device.copy(window(found, along(lead, corner), shape), window(array, along(first, corner), shape))
    return found


def _blocks(
    ctx: Context, operands: Sequence[Array], *, ring: Ring, step: int, ids_in_layout: bool, **attrs: Any
) -> Iterator[_Block]:
    q, k, v, key, query_ids, key_ids = operands
    if query_ids is not None:
        ctx.reports_errors = True  # also on a rank with no block, since the ranks check for bad ids together

    @functools.cache
    def cut(chunk: Chunk, is_keys: bool, lead: int = 0) -> list[Array]:
        first_id = chunk.rank * ring.rows + chunk.row if ids_in_layout else chunk.first
        ids = _rows(ctx, key_ids if is_keys else query_ids, first_id, chunk.length, lead=lead)
        return [*(_rows(ctx, each, chunk.row, chunk.length, lead=lead) for each in ((k, v) if is_keys else (q,))), ids]

    for queries, keys in ring.blocks(ctx.offset("q")[1] // ring.rows, step) if q.size else ():
        lead, mask = 0 if key is None else keys.first % KEYS_PER_DRAW, None
        if lead:
            ctx.fill(seen := ctx.empty((1, 1, 1, keys.length), boolean), 1)
            mask = _rows(ctx, seen, 0, keys.length, axis=3, lead=lead)
        (q_rows, q_ids), (k_rows, v_rows, k_ids) = cut(queries, False), cut(keys, True, lead)
        settings = {**attrs, "first_key": keys.first - lead}
        if ring.window is not None:
            settings["window"] = ring.window
        if ring.window is not None or (ring.is_causal and keys == queries):
            settings["causal_offset"] = lead - keys.first  # the launcher adds the position of the first query
        inputs = [q_rows, k_rows, v_rows, mask, key, q_ids, k_ids, None]
        yield _Block(queries, keys, lead, _Positioned(ctx, queries.first, ring.length), inputs, settings)


def ring_launchers(
    forward: Launcher, backward: Launcher, merge: Callable[..., None], add_rows: Callable[..., None]
) -> tuple[Launcher, Launcher]:
    """A step and its gradient, from a device's launchers of `varlen_attention` and of these two kernels:

    ``merge(ctx, out, stats, part, part_stats, row)`` merges a block's result into the rows from `row` on.
    ``add_rows(ctx, total, term, row, lead)`` adds `term`, but for its first `lead` rows, to the rows from `row` on.
    """

    def step(ctx: Context, *arrays: Array, **attrs: Any) -> None:
        *operands, earlier_out, earlier_stats, out, stats = arrays
        for target, earlier in (out, earlier_out), (stats, earlier_stats):
            if earlier is None:
                ctx.fill(target, 0)
            else:
                ctx.device.copy_whole(target, earlier)
        batch, _, heads, size = out.shape
        for block in _blocks(ctx, operands, **attrs):
            part = ctx.empty((batch, block.queries.length, heads, size), operands[0].dtype)
            part_stats = ctx.empty((batch, heads, block.queries.length, 2), stats.dtype)
            forward(block.context, *block.inputs, part, part_stats, None, **block.attrs)
            merge(ctx, out, stats, part, part_stats, block.queries.row)

    def step_grad(ctx: Context, *arrays: Array, **attrs: Any) -> None:
        *operands, out, stats, out_grad, lse_grad, q_grad, k_grad, v_grad = arrays
        for grad in q_grad, k_grad, v_grad:
            ctx.fill(grad, 0)
        for block in _blocks(ctx, operands, **attrs):
            by_query = (out, 1), (stats, 2), (out_grad, 1), (lse_grad, 2)
            results = [_rows(ctx, each, block.queries.row, block.queries.length, axis) for each, axis in by_query]
            q_term, k_term, v_term = (ctx.empty(each.shape, each.dtype) for each in block.inputs[:3])
            backward(block.context, *block.inputs, *results, q_term, k_term, v_term, **block.attrs)
            add_rows(ctx, q_grad, q_term, block.queries.row, 0)
            add_rows(ctx, k_grad, k_term, block.keys.row, block.lead)
            add_rows(ctx, v_grad, v_term, block.keys.row, block.lead)

    return step, step_grad

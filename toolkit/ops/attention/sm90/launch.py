"""Launchers for attention on Hopper, with the signatures of the portable ones."""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.dtypes import HALVES
from toolkit.kernel import THREADS, blocks_for, sm90
from toolkit.ops.attention.cuda import Call, describe, row_terms
from toolkit.ops.attention.cuda_backward import TERMS
from toolkit.ops.attention.cuda_forward import log_sum_exp
from toolkit.ops.attention.sm90 import backward, forward
from toolkit.ops.attention.sm90.parts import BLOCK_THREADS, GROUP_ROWS, ROWS, VECTOR, Schedule

SIZES = 64, 128
"""Head sizes as compiled. TMA pads a narrower head with zeros."""


def supports(ctx: Context, q: Any, k: Any, v: Any, mask: Any, key: Any, *others: Any, **attrs: Any) -> bool:
    """No mask, no dropout, and no decoding, which has its own kernel. A tensor map cannot be empty."""
    fits = all(each.size and each.shape[-1] % VECTOR == 0 and each.shape[-1] <= SIZES[-1] for each in (q, k, v))
    return q.dtype in HALVES and fits and mask is None and key is None and not attrs.get("split_keys")


def _maps(rows: int, *arrays: Any) -> list[sm90.TensorMap]:
    """Of [batch, length, slots, size], for `rows` tokens of one head."""
    return [sm90.TensorMap(array, (1, rows, 1, SIZES[0])) for array in arrays]


def _launch(ctx: Context, make_kernel: Any, call: Call, heads: int, length: int, *args: Any) -> None:
    """With a job for each tile of `length` rows in each of `heads` heads."""
    q, tiles = call.operands[0], blocks_for(length, ROWS)
    kernel, smem = make_kernel(q.dtype, next(size for size in SIZES if size >= call.size))
    jobs, most = q.shape[0] * heads * tiles, ctx.target.multiprocessors
    is_causal = call.problem.causal_offset < call.problem.keys
    schedule = Schedule(jobs, tiles, heads, run=2 if is_causal and jobs > most else 1)
    blocks = min(blocks_for(jobs, schedule.run), most)
    ctx.launch(kernel, blocks, BLOCK_THREADS, *args, call.limits, call.problem, schedule, shared_bytes=smem.nbytes)


def varlen_forward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    *inputs, out, stats, lse = arrays
    call = describe(ctx, inputs, out, **attrs)
    (q, k, v), problem = call.operands, call.problem
    maps = *_maps(ROWS, q), *_maps(forward.STEP, k, v), *_maps(GROUP_ROWS, out)
    _launch(ctx, forward.forward_kernel, call, problem.heads, problem.queries, *maps, stats)
    if lse is not None:
        ctx.launch(log_sum_exp, blocks_for(lse.size), THREADS, lse, stats)


def varlen_backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
    *inputs, out, stats, out_grad, lse_grad, q_grad, k_grad, v_grad = arrays
    call = describe(ctx, inputs, out, **attrs)
    (q, k, v), problem, step = call.operands, call.problem, backward.STEP
    by_head = row_terms(ctx, out, stats, out_grad, lse_grad).reshape(out.shape[0], problem.heads, -1)
    terms = sm90.TensorMap(by_head, (1, 1, GROUP_ROWS * TERMS), swizzle=0)

    maps = *_maps(ROWS, q), *_maps(step, k, v), *_maps(ROWS, out_grad), terms, *_maps(GROUP_ROWS, q_grad)
    _launch(ctx, backward.query_kernel, call, problem.heads, problem.queries, *maps)
    maps = *_maps(step, q), *_maps(ROWS, k, v), *_maps(step, out_grad), terms, *_maps(GROUP_ROWS, k_grad, v_grad)
    _launch(ctx, backward.key_value_kernel, call, problem.heads // problem.group, problem.keys, *maps)

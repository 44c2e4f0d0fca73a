"""The CUDA launchers of attention. Their signatures are those of `varlen_forward` and `varlen_backward` in `cuda.py`.

Every forward variant writes the same `stats`, so the two passes are chosen apart.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.op import Launcher
from toolkit.core.variants import Variant, Variants, has_wgmma
from toolkit.jit.target import Target
from toolkit.kernel import has_tensor_cores
from toolkit.ops.attention import cuda
from toolkit.ops.attention.cuda_backward import key_value_storage, query_storage
from toolkit.ops.attention.cuda_forward import forward_storage
from toolkit.ops.attention.cuda_scores import Tiling
from toolkit.ops.attention.launch import narrower_launchers
from toolkit.ops.matmul.variants import dtype_name

SM90 = "toolkit.ops.attention.sm90.launch"
SHORT = 512
WARPS = 4


def _compiled_size(q: Any, v: Any) -> int:
    return max(64, 1 << (max(q.shape[-1], v.shape[-1]) - 1).bit_length())


def _tiling(warp_rows: int, step: int, q: Any, v: Any) -> Tiling:
    size = _compiled_size(q, v)
    return Tiling(size, WARPS, warp_rows, step, size)


def _retiled(launcher: Launcher, storages: tuple[Any, ...], warp_rows: int, step: int) -> Variant:
    """For 16-bit heads up to size 128, with no mask, dropout or lengths: more would spill registers."""

    def launch(ctx: Context, q: Any, k: Any, v: Any, *others: Any, **attrs: Any) -> None:
        launcher(ctx, q, k, v, *others, tiling=_tiling(warp_rows, step, q, v), **attrs)

    def supports(ctx: Context, q: Any, k: Any, v: Any, *others: Any, **attrs: Any) -> bool:
        is_plain = all(each is None for each in others[:5]) and "window" not in attrs and not attrs.get("split_keys")
        tiling = _tiling(warp_rows, step, q, v)
        return is_plain and tiling.size <= 128 and _fits(tiling, storages, q.dtype, ctx.target)

    return Variant(f"{WARPS * warp_rows}x{step}", launch, supports)


@functools.cache
def _fits(tiling: Tiling, storages: tuple[Any, ...], dtype: np.dtype, target: Target) -> bool:
    if dtype.itemsize != 2 or not has_tensor_cores(dtype, target.compute_capability):
        return False
    return all(storage(tiling, dtype, True).nbytes <= cuda.shared_memory_budget(target) for storage in storages)


_forward = functools.partial(_retiled, cuda.varlen_forward, (forward_storage,))
_backward = functools.partial(_retiled, cuda.varlen_backward, (query_storage, key_value_storage))


def _kind(ctx: Context, q: Any, k: Any, v: Any, *others: Any, causal_offset: int | None = None, **attrs: Any) -> str:
    length = "decoding" if q.shape[1] == 1 else "short" if q.shape[1] <= SHORT else "long"
    return f"{dtype_name(q.dtype)} size {_compiled_size(q, v)} {'full' if causal_offset is None else 'causal'} {length}"


varlen_forward = Variants(
    "attention",
    [
        Variant("portable", cuda.varlen_forward),
        _forward(16, 64),
        _forward(16, 32),
        Variant("sm90", f"{SM90}:varlen_forward", f"{SM90}:supports", can_hang=True, runs_on=has_wgmma),
    ],
    _kind,
    samples="toolkit.ops.attention.samples:forward_samples",
)
varlen_backward = Variants(
    "attention_grad",
    [
        Variant("portable", cuda.varlen_backward),
        _backward(16, 32),
        Variant("sm90", f"{SM90}:varlen_backward", f"{SM90}:supports", can_hang=True, runs_on=has_wgmma),
    ],
    _kind,
    samples="toolkit.ops.attention.samples:backward_samples",
)
forward, backward, packed_forward, packed_backward = narrower_launchers(varlen_forward, varlen_backward, cuda.as_slots)

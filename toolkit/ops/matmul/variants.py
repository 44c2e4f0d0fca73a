"""The CUDA launchers of a matrix product. Each has the signature of `cuda.gemm`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from toolkit.core.context import Context
from toolkit.core.variants import Variant, Variants, has_wgmma
from toolkit.dtypes import float32
from toolkit.jit.target import Target
from toolkit.kernel import blocks_for, has_tensor_cores
from toolkit.ops.matmul import cuda
from toolkit.ops.matmul.tilings import Tiling

TENSOR_CORE_TILINGS = Tiling(128, 128, 32, 4), Tiling(128, 64, 64, 3), Tiling(64, 128, 64, 3)
SM_75_TILINGS = Tiling(64, 128, 32, 2), Tiling(128, 64, 64, 2)
FLOAT32_TILINGS = (Tiling(64, 64, 32, 3),)

SM90 = "toolkit.ops.matmul.sm90.plain"

THIN = 64
SMALL_PRODUCTS = 2**30
SHALLOW = 1024
MANY_TILES = 256  # of 128 x 128: about two for each multiprocessor


def retiled(launcher: Callable[..., None]) -> Iterator[Variant]:
    """A portable launcher with one tiling for every size. Its first array has the operands' dtype."""
    for tiling in (*TENSOR_CORE_TILINGS, *SM_75_TILINGS, *FLOAT32_TILINGS):
        bound = functools.partial(launcher, tiling=tiling), functools.partial(_suits, tiling)
        yield Variant("{}x{}x{}/{}".format(*tiling), *bound, runs_on=functools.partial(_is_for, tiling))


def _is_for(tiling: Tiling, target: Target) -> bool:
    """Where copies are synchronous, a third stage buys nothing."""
    return (tiling in SM_75_TILINGS) == (target.compute_capability < (8, 0))


def _suits(tiling: Tiling, ctx: Context, operand: Any, *others: Any, **attrs: Any) -> bool:
    on_tensor_cores = has_tensor_cores(operand.dtype, ctx.compute_capability, ctx.allow_tf32)
    if tiling in FLOAT32_TILINGS:
        return operand.dtype == float32 and not on_tensor_cores
    return operand.dtype.itemsize == 2 and on_tensor_cores


def _size_class(shape: tuple[int, ...], depth: int) -> str:
    batch, rows, columns = shape
    if min(rows, columns) <= THIN:
        return "thin"
    if batch * rows * columns * depth < SMALL_PRODUCTS:
        return "small"
    if depth <= SHALLOW:
        return "shallow"
    return "few tiles" if batch * blocks_for(rows, 128) * blocks_for(columns, 128) < MANY_TILES else "large"


dtype_name = functools.cache(str)  # NumPy takes microseconds over it


def _kind(
    ctx: Context, a: Any, b: Any, bias: Any, out: Any, transpose_a: bool, transpose_b: bool, **others: Any
) -> str:
    size = _size_class(out.shape, a.shape[1 if transpose_a else 2])
    return f"{dtype_name(a.dtype)} {'NT'[bool(transpose_a)]}{'NT'[bool(transpose_b)]} {size}"


gemm = Variants(
    "matmul",
    [
        Variant("portable", cuda.gemm),
        *retiled(cuda.gemm),
        *(
            Variant(name, f"{SM90}:{launcher}", f"{SM90}:supports", can_hang=True, runs_on=has_wgmma)
            for name, launcher in (("sm90", "gemm"), ("sm90 128x128", "narrow_gemm"), ("sm90 128x256", "wide_gemm"))
        ),
    ],
    _kind,
    samples="toolkit.ops.matmul.samples:samples",
)

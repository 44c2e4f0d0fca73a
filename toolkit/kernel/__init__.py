"""What CUDA kernels are written with, ours and yours."""

from toolkit import interrupts as _interrupts
from toolkit.jit.compiler import missing_compiler as _missing_compiler

if _problem := _missing_compiler():

    def __getattr__(name: str) -> object:
        """The package itself imports anywhere, so that `from toolkit import *` does."""
        if name in __all__:
            raise ImportError(f"tk.kernel.{name} is not available: {_problem}")
        raise AttributeError(f"module 'toolkit.kernel' has no attribute {name!r}")
else:
    with _interrupts.deferred():
        from toolkit.kernel import extending as _extending
        from toolkit.kernel import sm90
        from toolkit.kernel.errors import report_error
        from toolkit.kernel.fragments import fragment, has_tensor_cores, mma, mma_simt, store_fragment
        from toolkit.kernel.indices import (
            FULL_MASK,
            THREADS,
            WARP_SIZE,
            blocks_for,
            device_function,
            divmod32,
            lane_index,
            strided_layout,
            strided_offset,
            thread_index,
            warp_index,
        )
        from toolkit.kernel.loops import rolled, unrolled
        from toolkit.kernel.memory import VECTOR_BYTES, copy_vector, load, load_master, load_vector, store, vector_width
        from toolkit.kernel.prefetching import prefetch
        from toolkit.kernel.ptx import inline_ptx
        from toolkit.kernel.random import dropout_mask, dropout_threshold, philox
        from toolkit.kernel.reductions import block_max, block_sum, quad_max, quad_sum, warp_max, warp_sum
        from toolkit.kernel.rows import RowLayout, row_layout
        from toolkit.kernel.tiles import (
            Ring,
            SharedStorage,
            SharedTile,
            cp_async_commit,
            cp_async_wait,
            global_tile,
            load_async,
            pad_rows,
            store_tile,
        )
        from toolkit.kernel.vectors import (
            Vector,
            cast_like,
            fast_exp,
            make_vector,
            map_vector,
            mask_vector,
            maximum,
            minimum,
            mul_rn,
            rsqrt,
            splat,
            vector_max,
            vector_sum,
            where,
        )

        _extending.keep_constants(__name__)

__all__ = [
    "FULL_MASK",
    "THREADS",
    "VECTOR_BYTES",
    "WARP_SIZE",
    "Ring",
    "RowLayout",
    "SharedStorage",
    "SharedTile",
    "Vector",
    "block_max",
    "block_sum",
    "blocks_for",
    "cast_like",
    "copy_vector",
    "cp_async_commit",
    "cp_async_wait",
    "device_function",
    "divmod32",
    "dropout_mask",
    "dropout_threshold",
    "fast_exp",
    "fragment",
    "global_tile",
    "has_tensor_cores",
    "inline_ptx",
    "lane_index",
    "load",
    "load_async",
    "load_master",
    "load_vector",
    "make_vector",
    "map_vector",
    "mask_vector",
    "maximum",
    "minimum",
    "mma",
    "mma_simt",
    "mul_rn",
    "pad_rows",
    "philox",
    "prefetch",
    "quad_max",
    "quad_sum",
    "report_error",
    "rolled",
    "row_layout",
    "rsqrt",
    "sm90",
    "splat",
    "store",
    "store_fragment",
    "store_tile",
    "strided_layout",
    "strided_offset",
    "thread_index",
    "unrolled",
    "vector_max",
    "vector_sum",
    "vector_width",
    "warp_index",
    "warp_max",
    "warp_sum",
    "where",
]


def __dir__() -> list[str]:
    return [] if _problem else __all__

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
        from toolkit.kernel.loops import rolled, unrolled
        from toolkit.kernel.ptx import inline_ptx
        from toolkit.kernel.rows import RowLayout, row_layout
        from toolkit.kernel.vectors import (
            Vector,
            cast_like,
            copy_vector,
            load,
            load_master,
            load_vector,
            map_vector,
            mask_vector,
            maximum,
            splat,
            store,
            vector_max,
            vector_sum,
            vector_width,
        )
        from toolkit.kernel.warp import (
            FULL_MASK,
            THREADS,
            WARP_SIZE,
            block_max,
            block_sum,
            blocks_for,
            device_function,
            divmod32,
            dropout_mask,
            lane_index,
            report_error,
            strided_layout,
            strided_offset,
            thread_index,
            warp_index,
            warp_max,
            warp_sum,
        )

__all__ = [
    "FULL_MASK",
    "THREADS",
    "WARP_SIZE",
    "RowLayout",
    "Vector",
    "block_max",
    "block_sum",
    "blocks_for",
    "cast_like",
    "copy_vector",
    "device_function",
    "divmod32",
    "dropout_mask",
    "inline_ptx",
    "lane_index",
    "load",
    "load_master",
    "load_vector",
    "map_vector",
    "mask_vector",
    "maximum",
    "report_error",
    "rolled",
    "row_layout",
    "splat",
    "store",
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
]

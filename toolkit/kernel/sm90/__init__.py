"""Hopper's asynchronous hardware: TMA copies, pipelines of mbarriers, and `wgmma`. Kernels that use it need sm_90a."""

from toolkit.jit.tensor_map import TensorMap
from toolkit.kernel import extending as _extending
from toolkit.kernel.sm90.pipeline import Pipeline
from toolkit.kernel.sm90.tiles import SwizzledTile, stmatrix
from toolkit.kernel.sm90.tma import fence_proxy_async, tma_load, tma_store, tma_store_wait
from toolkit.kernel.sm90.warpgroups import (
    WARPGROUP_SIZE,
    elect_one,
    named_barrier,
    setmaxnreg_dec,
    setmaxnreg_inc,
    warpgroup_index,
)
from toolkit.kernel.sm90.wgmma import wgmma, wgmma_wait

_extending.keep_constants(__name__)

__all__ = [
    "WARPGROUP_SIZE",
    "Pipeline",
    "SwizzledTile",
    "TensorMap",
    "elect_one",
    "fence_proxy_async",
    "named_barrier",
    "setmaxnreg_dec",
    "setmaxnreg_inc",
    "stmatrix",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_index",
    "wgmma",
    "wgmma_wait",
]


def __dir__() -> list[str]:
    return __all__

"""Asks the CUDA driver which GPU is ours, what it can do, and whose memory a pointer is."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import driver
from numba import cuda

from toolkit.jit.limits import WARP_SIZE, Multiprocessor
from toolkit.jit.target import Target
from toolkit.machine import place_on_machine


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values of a driver call, which returns its status first."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[1:]


@functools.cache
def select_gpu() -> Any:
    """The GPU of this process: each MPI rank takes its own; otherwise it is the current one, or the first."""
    if (place := place_on_machine()) and place[1] > 1:
        cuda.select_device(place[0] % len(cuda.gpus))
    return cuda.get_current_device()


def check_pointer(name: str, pointer: int) -> None:
    """Raise unless the current GPU's kernels can use this memory: its own, or pinned on the host."""
    status, kind = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer)
    if status == driver.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise ValueError(f"{name}: got the address {pointer:#x}, which is not CUDA memory, or has been freed")
    checked((status,))
    if kind == driver.CUmemorytype.CU_MEMORYTYPE_HOST:
        return
    # Peer access or managed memory would let a kernel read it, but we do not wait for the other GPU's streams.
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    (owner,), ours = checked(driver.cuPointerGetAttribute(ordinal, pointer)), cuda.get_current_device().id
    if owner != ours:
        raise ValueError(
            f"{name}: got memory of GPU {owner}, but 'cuda' is GPU {ours} in this process; "
            "move it there, or choose the GPU with CUDA_VISIBLE_DEVICES"
        )


def query_target(index: int) -> Target:
    """From the driver, not from a table, so that a card newer than this code gets its own limits."""
    (gpu,) = checked(driver.cuDeviceGet(index))

    def ask(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(driver.cuDeviceGetAttribute(attribute, gpu))[0]

    limits = Multiprocessor(
        warps=ask("MAX_THREADS_PER_MULTIPROCESSOR") // WARP_SIZE,
        blocks=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        shared_bytes=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        shared_bytes_per_block=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )
    capability = ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")
    return Target(capability, ask("MULTIPROCESSOR_COUNT"), limits, has_wgmma=capability == (9, 0))

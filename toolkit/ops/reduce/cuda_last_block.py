"""Lets one launch finish a sum that several of its blocks began: the last of them to finish adds up what all wrote.

No block waits for another, and the terms are added in the order of the blocks, so the bits never depend on timing.
"""

from __future__ import annotations

from numba import cuda
from numpy import int32, uint32

from toolkit.kernel import device_function


@device_function
def is_last_block(arrivals, index, blocks):
    """True in the last of `blocks` blocks to get here, which may then read all that the others wrote before.

    `arrivals` is the device's array of counters, and `index` the one that these blocks share. The last arrival wraps
    it round to zero, ready for the next launch. Every thread of the block must call this.
    """
    cuda.syncthreads()
    is_last = False
    if cuda.threadIdx.x == 0 and cuda.threadIdx.y == 0:
        cuda.threadfence()
        is_last = cuda.atomic.inc(arrivals, uint32(index), uint32(blocks - 1)) == uint32(blocks - 1)
        cuda.threadfence()
    return cuda.syncthreads_or(int32(is_last)) != 0

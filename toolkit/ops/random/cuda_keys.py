from __future__ import annotations

from numba import cuda
from numpy import uint32

from toolkit.core.context import Context
from toolkit.devices.arrays import DeviceArray
from toolkit.ops.optim.cuda_tables import column

KEYS_PER_LAUNCH = 64


@cuda.jit
def draw_keys(state, keys):
    """One block, with a thread for each key. A key is the seed and the number of its call."""
    seed, call = state[0], state[1]
    cuda.syncthreads()
    key = keys[uint32(cuda.threadIdx.x)]
    key[0], key[1] = seed, call + cuda.threadIdx.x
    if cuda.threadIdx.x == 0:
        state[1] = call + cuda.blockDim.x


def draw(ctx: Context, state: DeviceArray, increment: DeviceArray, *keys: DeviceArray) -> None:
    for first in range(0, len(keys), KEYS_PER_LAUNCH):
        part = keys[first : first + KEYS_PER_LAUNCH]
        ctx.launch(draw_keys, 1, len(part), state, column(part, KEYS_PER_LAUNCH))

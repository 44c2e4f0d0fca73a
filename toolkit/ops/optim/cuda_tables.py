"""One launch for many tensors. Their addresses travel in its parameters, since a captured launch can upload nothing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic
from numpy import uint32

from toolkit.devices.arrays import DeviceArray
from toolkit.jit.pointers import Pointers
from toolkit.kernel import device_function


def column(arrays: Sequence[DeviceArray | None], capacity: int) -> Pointers | None:
    """One array of each tensor, then empty ones up to `capacity`, so that one compiled kernel serves any count."""
    if (first := arrays[0]) is None:
        return None
    return Pointers((*arrays, *[DeviceArray((0,), first.dtype, first.memory)] * (capacity - len(arrays))))


@intrinsic
def part_of(typing_context, pointers, tensor, start, count):
    """`count` elements from `start` of one array of a `column`, or None if that is None."""
    if pointers == types.none:
        return types.none(pointers, tensor, start, count), lambda context, *_: context.get_dummy_value()
    result = types.Array(pointers.dtype.dtype, 1, "C")

    def generate(context, builder, signature, args):
        pick = context.get_function(operator.getitem, pointers.dtype(pointers, types.uintp))
        array, itemsize = context.make_array(result)(context, builder), args[3].type(result.dtype.bitwidth // 8)
        array.data, array.nitems, array.itemsize = builder.gep(pick(builder, args[:2]), [args[2]]), args[3], itemsize
        array.shape, array.strides = (cgutils.pack_array(builder, [each]) for each in (args[3], itemsize))
        return array._getvalue()

    return result(pointers, types.uintp, types.intp, types.intp), generate


@device_function
def find_tensor(first_blocks: Any, block: Any) -> Any:
    """The last tensor whose first block is not after this one, and the block's place among that tensor's."""
    low, high, first = uint32(0), uint32(len(first_blocks)), uint32(0)
    while high - low > 1:
        middle = uint32((low + high) >> 1)
        found = first_blocks[middle]
        if found <= block:
            low, first = middle, found
        else:
            high = middle
    return low, uint32(block - first)

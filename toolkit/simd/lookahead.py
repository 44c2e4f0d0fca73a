"""A queue of memory that a kernel will soon copy. `multiply_panel` prefetches a little of it between its tiles.

A product leaves the memory bus idle, and a copy of strided rows leaves the arithmetic idle; the queue overlaps the two.
It is only a hint: what does not fit is dropped, and no address in it is ever read.

    queue = np.zeros(QUEUE_SIZE, np.int64)
    expect_rows(pointer(queue, 0), next_tile, stride, rows, columns)
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from toolkit.simd.jit import helper
from toolkit.simd.types import CACHE_LINE, I8, I64, VECTOR_BYTES, call, prefetch_line

_PIECE_BYTES = 4 * CACHE_LINE
_PIECES_PER_TURN = 3 * VECTOR_BYTES // 32  # wider vectors make a larger tile, and so fewer turns
# A ring of the pieces' addresses, and after it how many were ever taken and added.
_RING = 1024
_TAKEN, _ADDED = _RING, _RING + 1
QUEUE_SIZE = _RING + 2


@intrinsic
def _address(typing, memory, index):
    def generate(context, builder, signature, arguments):
        return builder.ptrtoint(builder.gep(arguments[0], [arguments[1]]), I64)

    return types.int64(memory, types.int64), generate


@helper
def expect_rows(queue, start, stride, rows, columns):
    added, full = queue[_ADDED], queue[_TAKEN] + _RING
    for row in range(rows):
        address, end = _address(start, row * stride), _address(start, row * stride + columns)
        while address < end and added < full:
            queue[added % _RING] = address
            address, added = address + _PIECE_BYTES, added + 1
    queue[_ADDED] = added


def emit_turn(builder: ir.IRBuilder, queue: ir.Value) -> None:
    """Prefetch the next few pieces."""
    taken, added = (builder.load(builder.gep(queue, [I64(counter)])) for counter in (_TAKEN, _ADDED))
    with builder.if_then(builder.icmp_signed("<", taken, added)):
        for piece in range(_PIECES_PER_TURN):
            next_taken = call(builder, "llvm.smin.i64", I64, builder.add(taken, I64(piece + 1)), added)
            place = builder.and_(builder.sub(next_taken, I64(1)), I64(_RING - 1))
            start = builder.inttoptr(builder.load(builder.gep(queue, [place])), I8.as_pointer())
            for offset in range(0, _PIECE_BYTES, CACHE_LINE):
                prefetch_line(builder, builder.gep(start, [I64(offset)]), first_level=False)
        builder.store(next_taken, builder.gep(queue, [I64(_TAKEN)]))

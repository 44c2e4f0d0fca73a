"""Where the bytes of a TMA box and of a wgmma operand are: the layout rules, which the sanitizer follows too.

They are those of the PTX ISA, and of CuTe's `make_gmma_desc`. Addresses are offsets in the block's shared memory.
"""

from toolkit.emulator.hopper.layout import CHUNK, ELEMENT_BYTES
from toolkit.emulator.layout import NONE
from toolkit.emulator.runtime.hopper.records import Copy, map_of
from toolkit.emulator.runtime.primitives import native

FIELD = 0x3FFF  # a descriptor's address and two offsets each count chunks in 14 bits


@native
def swizzled(address: int, span: int) -> int:
    """The chunks of each `span` bytes are permuted by the number of their 128-byte line."""
    return address ^ (address >> 3 & span - CHUNK)


@native
def operand_start(descriptor: int) -> int:
    return (descriptor & FIELD) * CHUNK


@native
def operand_span(descriptor: int) -> int:
    mode = descriptor >> 62 & 3
    return 256 >> mode if mode else CHUNK


@native
def core_start(descriptor: int, is_transposed: int, outer: int, inner: int) -> int:
    """Before the swizzle, the first chunk of core matrix `outer` along m or n and `inner` along k.

    Its 8 chunks are a span apart. Each is one row along k, or if transposed, 8 rows at one k.
    """
    start, span = operand_start(descriptor), operand_span(descriptor)
    leading, stride = (descriptor >> 16 & FIELD) * CHUNK, (descriptor >> 32 & FIELD) * CHUNK
    if span == CHUNK:
        return start + outer * stride + inner * leading
    if not is_transposed:
        return start + outer * stride + inner * CHUNK
    return start + outer * CHUNK % span + outer * CHUNK // span * leading + inner * stride


@native
def element_bytes(copy: Copy) -> int:
    return ELEMENT_BYTES[map_of(copy, 0).elemtype]


@native
def box_chunk(copy: Copy, row: int, byte: int) -> int:
    return swizzled(copy.shared + row * copy.row_bytes + byte, CHUNK << map_of(copy, 0).swizzle_mode)


@native
def row_offset(copy: Copy, row: int) -> int:
    """From the tensor's start to the line of it that a row of the box lies on; NONE if that is outside it."""
    tensor, offset = map_of(copy, 0), 0
    for axis in range(1, tensor.rank + 1):
        coordinate = copy.coordinates[axis] + row % tensor.box_dim[axis]
        if not 0 <= coordinate < tensor.global_dim[axis]:
            return NONE
        row, offset = row // tensor.box_dim[axis], offset + coordinate * tensor.global_stride[axis - 1]
    return offset


@native
def first_byte(copy: Copy) -> int:
    """Of the box, along a line of the tensor."""
    return copy.coordinates[0] * element_bytes(copy)


@native
def line_bytes(copy: Copy) -> int:
    return map_of(copy, 0).global_dim[0] * element_bytes(copy)

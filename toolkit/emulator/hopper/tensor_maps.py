"""The 128 bytes of a tensor map. A card's encoding is not published, so the emulator has its own."""

import numpy as np

from toolkit.emulator.hopper.layout import CHUNK, ELEMENT_BYTES, TENSOR_MAP
from toolkit.emulator.instructions import UnsupportedError
from toolkit.emulator.layout import offset_of
from toolkit.emulator.ptx import Address, Instruction, Literal, Operand, Register
from toolkit.emulator.variables import literal_bits
from toolkit.jit.tensor_map import SWIZZLES, TensorMap

HALVES: Operand = [Register(f"tensor map half {index}", 64) for index in range(2)]


def encode(name: str, tensor_map: TensorMap, address: int) -> bytes:
    """`address` is the array's, as the kernel sees it."""
    itemsize, rank = tensor_map.array.itemsize, len(tensor_map.shape)
    if address % CHUNK:
        raise ValueError(f"argument `{name}` maps an array that does not start at a multiple of {CHUNK} bytes")
    encoded = np.zeros((), TENSOR_MAP)
    encoded["global_address"], encoded["rank"] = address + tensor_map.start * itemsize, rank - 1
    encoded["global_stride"][: rank - 1] = [stride * itemsize for stride in tensor_map.strides[-2::-1]]
    encoded["global_dim"][:rank], encoded["box_dim"][:rank] = tensor_map.shape[::-1], tensor_map.box[::-1]
    encoded["element_stride"], encoded["elemtype"] = 1, ELEMENT_BYTES.index(itemsize)
    encoded["swizzle_mode"] = SWIZZLES.index(tensor_map.swizzle)
    return encoded.tobytes()


def lower_edit(instruction: Instruction) -> list[tuple[str, list[Operand]]]:
    """A kernel that builds a map itself sets its fields, and copies it to global memory: plain loads and stores."""
    _, verb, *parts = instruction.opcode.split(".")
    target, second, *rest = instruction.operands
    if not isinstance(target, Address):
        raise UnsupportedError
    if verb == "cp_fenceproxy" and isinstance(second, Address):
        return [
            step
            for offset in range(0, TENSOR_MAP.itemsize, CHUNK)
            for step in [
                ("ld.shared.v2.b64", [HALVES, Address(second.base, second.offset + offset)]),
                ("st.global.v2.b64", [Address(target.base, target.offset + offset), HALVES]),
            ]
        ]
    if verb != "replace" or parts[1] not in (TENSOR_MAP.names or ()):
        raise UnsupportedError
    field, axis = parts[1], instruction.scalar(1) if rest else Literal("0")
    index = literal_bits(axis.text, "u32") if isinstance(axis, Literal) else None
    if index is None:
        raise UnsupportedError
    offset = target.offset + offset_of(TENSOR_MAP, field) + index * TENSOR_MAP[field].base.itemsize
    opcode = ".".join(["st", *(part for part in parts[2:] if part != "b1024")])
    return [(opcode, [Address(target.base, offset), instruction.operands[-1]])]

"""Turns Python arguments into Numba types, kernel parameters and memory regions."""

import enum
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.emulator.hopper.tensor_maps import encode
from toolkit.emulator.program import Program
from toolkit.emulator.variables import literal_bits, region_start
from toolkit.jit.pointers import Pointers
from toolkit.jit.specializing import array_type
from toolkit.jit.tensor_map import TENSOR_MAP_ALIGNMENT, TensorMap

ALLOCATION_ALIGNMENT = 256
WANTED = "a NumPy array, a number, None, or a tuple of those"


class Buffer(NamedTuple):
    """The bytes that an array argument spans."""

    name: str
    array: np.ndarray
    start: int  # as the kernel sees it
    size: int
    host: int
    first_element: int


def type_key(value: Any) -> object:
    """Cheap to compute, and equal for two values only if their Numba types are."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous
    if type(value) is Pointers:
        return Pointers, value.arrays[0].dtype, len(value.arrays)
    if isinstance(value, tuple):
        return type(value), *map(type_key, value)
    if isinstance(value, TensorMap):
        return TensorMap, value.array.dtype, value.box, value.swizzle
    if type(value) is int:
        return value >= 2**63
    return value.dtype if isinstance(value, np.generic) else type(value)


def type_array(name: str, value: Any) -> Any:
    """The type of an argument that is no scalar or tuple."""
    if isinstance(value, np.ndarray):
        layout = "C" if value.flags.c_contiguous else "F" if value.flags.f_contiguous else "A"
        return array_type(name, value.dtype, value.ndim, layout)
    raise TypeError(f"argument `{name}` is a {type(value).__name__}; wanted {WANTED}")


def host_address(array: np.ndarray) -> int:
    return array.ctypes.data


@functools.cache
def _array_packer(ndim: int) -> struct.Struct:
    return struct.Struct(f"<{5 + 2 * ndim}q")


class Arguments:
    """The parameter bytes of one launch, and the arrays that they point into."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.parameters = bytearray()
        self.buffers: list[Buffer] = []

    def map_array(self, name: str, array: np.ndarray) -> int:
        """Give the array a region, aligned as it would be if its allocation came from cudaMalloc."""
        first = low = host_address(array)
        size = array.nbytes
        if size and not array.flags.c_contiguous:
            reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
            low += sum(reach for reach in reaches if reach < 0)
            size = sum(map(abs, reaches)) + array.itemsize
        owner = array.base
        allocation = host_address(owner) if isinstance(owner, np.ndarray) else first
        index = len(self.program.variables.regions) + len(self.buffers)
        start = region_start(index) + (low - (allocation & ~15)) % ALLOCATION_ALIGNMENT
        self.buffers.append(Buffer(name, array, start, size, low, start + first - low))
        return start + first - low

    def map_tensor(self, name: str, tensor_map: TensorMap) -> bytes:
        if not isinstance(tensor_map.array, np.ndarray):
            raise TypeError(f"argument `{name}` maps a {type(tensor_map.array).__name__}; wanted a NumPy array")
        return encode(name, tensor_map, self.map_array(name, tensor_map.array))

    def append(self, data: bytes, alignment: int) -> None:
        self.parameters += bytes(-len(self.parameters) % alignment) + data

    def add_numba_argument(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            data = self.map_array(name, value)
            fields = (0, 0, value.size, value.itemsize, data, *value.shape, *value.strides)
            self.append(_array_packer(value.ndim).pack(*fields), 8)
        elif isinstance(value, TensorMap):
            self.append(self.map_tensor(name, value), TENSOR_MAP_ALIGNMENT)
        elif isinstance(value, enum.Enum):
            self.add_numba_argument(name, value.value)
        elif type(value) is Pointers:
            for index, array in enumerate(value.arrays):
                self.append(struct.pack("<q", self.map_array(f"{name}[{index}]", array) if array.size else 0), 8)
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self.add_numba_argument(f"{name}[{index}]", item)
        elif value is None:
            self.append(bytes(8), 8)
        elif isinstance(value, np.void):
            self.append(struct.pack("<q", self.map_array(name, np.asarray(value))), 8)
        else:
            scalar = np.asarray(value)
            self.append(scalar.tobytes(), scalar.dtype.alignment)

    def add_ptx_argument(self, index: int, value: Any) -> None:
        """An array is a pointer to its first element, and a Python number takes the parameter's type."""
        parameter = self.program.kernel.parameters[index]
        size = parameter.size or 0
        if isinstance(value, np.ndarray):
            data = struct.pack("<q", self.map_array(str(index), value))
        elif isinstance(value, TensorMap):
            data = self.map_tensor(str(index), value)
        elif isinstance(value, np.generic):
            data = value.tobytes()
        elif isinstance(value, float) and parameter.type[0] in "fb" and size in (2, 4, 8):
            data = np.array(value, f"<f{size}").tobytes()
        elif (value is None or isinstance(value, int)) and -(256**size // 2) <= (value or 0) < 256**size:
            data = (literal_bits(str(int(value or 0)), parameter.type) or 0).to_bytes(size, "little")
        else:
            data = b""
        if len(data) != size:
            came = "an array" if isinstance(value, np.ndarray) else repr(value)
            came = "a tensor map" if isinstance(value, TensorMap) else came
            raise TypeError(f"argument {index} is {came}; wanted a value for a .{parameter.type} of {size} bytes")
        self.append(data, parameter.alignment)


def numba_arguments(program: Program, names: Sequence[str], values: Sequence[Any]) -> Arguments:
    arguments = Arguments(program)
    for name, value in zip(names, values, strict=True):
        arguments.add_numba_argument(name, value)
    if len(arguments.parameters) != program.variables.parameter_bytes:
        raise TypeError(f"the arguments {', '.join(names)} do not fit the parameters that Numba compiled for them")
    return arguments


def ptx_arguments(program: Program, values: Sequence[Any]) -> Arguments:
    if len(values) != len(program.kernel.parameters):
        raise TypeError(f"{program.kernel.name} takes {len(program.kernel.parameters)} arguments; got {len(values)}")
    arguments = Arguments(program)
    for index, value in enumerate(values):
        arguments.add_ptx_argument(index, value)
    return arguments

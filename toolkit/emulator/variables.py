"""Gives each variable that a kernel uses a region of the address space."""

import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from toolkit.emulator.layout import (
    REGION_MIDDLE,
    REGION_SHIFT,
    WINDOW_BASE,
    WINDOW_MIDDLE,
    WINDOW_REGIONS,
    WINDOW_SHIFT,
    Space,
)
from toolkit.emulator.ptx import Function, Module, Variable, type_bits
from toolkit.jit.errors import KernelError
from toolkit.jit.limits import MAX_LOCAL, MAX_STATIC_SHARED, round_up

SPACES = {"global": Space.GLOBAL, "shared": Space.SHARED, "local": Space.LOCAL, "const": Space.CONSTANT}
INTEGER = re.compile(r"(-?)(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?")
RAISED = "the exception code of a debug kernel"
PARAMETERS = 1  # the region of the kernel's own parameters; region 0 is empty


class StaticRegion(NamedTuple):
    description: str
    space: Space
    start: int
    size: int | None  # None for dynamic shared memory
    offset: int  # in the block's shared memory or the thread's local memory
    content: np.ndarray | None = None


def region_start(index: int) -> int:
    return (index << REGION_SHIFT) + REGION_MIDDLE


def literal_bits(text: str, type: str) -> int | None:
    """A PTX number as the bits of `type`, or None if the text is not a number."""
    float_format = {"f32": "f", "f64": "d"}.get(type)
    number: float
    if integer := INTEGER.fullmatch(text):
        sign, digits = integer.groups()
        whole = int(sign + digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
        if not float_format:
            return whole % (1 << max(type_bits(type), 8))
        number = whole
    elif exact := re.fullmatch(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))", text):
        digits = exact[2] or exact[3]
        if 4 * len(digits) == type_bits(type):
            return int(digits, 16) ^ (bool(exact[1]) << 4 * len(digits) - 1)
        number = struct.unpack(">f" if exact[2] else ">d", bytes.fromhex(digits))[0] * (-1 if exact[1] else 1)
    elif re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        number = float(text)
    else:
        return None
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(number, f"<f{max(type_bits(type), 16) // 8}").tobytes(), "little")


class Variables:
    def __init__(self, module: Module, kernel: Function) -> None:
        self.module = module
        self.parameter_offsets: dict[str, int] = {}
        self.parameter_bytes = self.shared_bytes = self.local_bytes = 0
        for parameter in kernel.parameters:
            self.parameter_offsets[parameter.name] = round_up(self.parameter_bytes, parameter.alignment)
            self.parameter_bytes = self.parameter_offsets[parameter.name] + (parameter.size or 0)
        self.regions = [
            StaticRegion("nothing", Space.GLOBAL, 0, 0, 0),
            StaticRegion("the kernel's parameters", Space.CONSTANT, region_start(PARAMETERS), self.parameter_bytes, 0),
        ]
        self.addresses = {name: region_start(PARAMETERS) + offset for name, offset in self.parameter_offsets.items()}
        self.dynamic_shared_address: int | None = None
        self.dynamic_alignment = 128

    @property
    def dynamic_shared_offset(self) -> int:
        return round_up(self.shared_bytes, self.dynamic_alignment)

    def lay_out_shared(self, names: Iterable[str]) -> None:
        """Place these shared arrays now, the dynamic ones last, so that the low bits of each address are its offset.

        Swizzles and wgmma's descriptors depend on those bits.
        """
        variables = [self.module.variables[name] for name in names]
        for variable in variables:
            if variable.size is not None:
                self.address(variable.name)
        self.dynamic_alignment = max([16, *(variable.alignment for variable in variables if variable.size is None)])
        offset = self.dynamic_shared_offset
        self.dynamic_shared_address = self.add_window("dynamic shared memory", Space.SHARED, None, offset)

    def address(self, name: str) -> int:
        """The address of a variable in its own space. Raises KeyError for a name that is not one."""
        if name not in self.addresses:
            variable = self.module.variables[name]
            if variable.space in ("global", "const"):
                self.place_in_global_memory(variable)
            elif variable.size is not None:
                self.addresses[name] = self.place_in_block(variable, variable.size)
            else:
                if self.dynamic_shared_address is None:
                    self.dynamic_shared_address = self.add_window("dynamic shared memory", Space.SHARED, None, 0)
                self.addresses[name] = self.dynamic_shared_address
        return self.addresses[name]

    def generic_address(self, name: str) -> int:
        address = self.address(name)
        return address + (WINDOW_BASE if self.module.variables[name].space in ("shared", "local") else 0)

    def place_in_block(self, variable: Variable, size: int) -> int:
        if variable.space == "shared":
            offset = round_up(self.shared_bytes, variable.alignment)
            self.shared_bytes = offset + size
            if self.shared_bytes > MAX_STATIC_SHARED:
                raise ValueError(
                    f"the kernel's shared arrays take {self.shared_bytes} bytes or more; wanted at most "
                    f"{MAX_STATIC_SHARED} (more must be dynamic shared memory)"
                )
            return self.add_window("a shared array", Space.SHARED, size, offset)
        offset = round_up(self.local_bytes, variable.alignment)
        self.local_bytes = offset + size
        if self.local_bytes > MAX_LOCAL:
            raise ValueError(f"a thread's local arrays take {self.local_bytes} bytes; wanted at most {MAX_LOCAL}")
        if variable.space == "local":
            return self.add_window("the thread's local arrays", Space.LOCAL, size, offset)
        start = region_start(len(self.regions))  # the argument of a call, private to each thread
        self.regions.append(StaticRegion("a call's parameter", Space.LOCAL, start, size, offset))
        return start

    def add_window(self, description: str, space: Space, size: int | None, offset: int) -> int:
        if len(self.regions) >= WINDOW_REGIONS:
            raise KernelError(f"the emulator runs kernels with at most {WINDOW_REGIONS} variables")
        address = (len(self.regions) << WINDOW_SHIFT) + WINDOW_MIDDLE + offset
        self.regions.append(StaticRegion(description, space, WINDOW_BASE + address, size, offset))
        return address

    def place_in_global_memory(self, variable: Variable) -> None:
        start = self.addresses[variable.name] = region_start(len(self.regions))
        content = np.zeros(variable.size or 0, np.uint8)
        space = SPACES[variable.space]
        description = "a constant array" if space == Space.CONSTANT else f"the variable {variable.name}"
        if variable.name.endswith("__errcode__"):  # read-only, so that the kernel stops where it raises
            space, description = Space.CONSTANT, RAISED
        self.regions.append(StaticRegion(description, space, start, content.size, 0, content))
        elements = content.view(f"<u{type_bits(variable.type) // 8}")
        elements[: len(variable.initial)] = [self.initial_value(text, variable.type) for text in variable.initial]

    def initial_value(self, text: str, type: str) -> int:
        bits = literal_bits(text, type)
        if bits is not None:
            return bits
        if masked := re.fullmatch(r"0[xX](FF0*)\((.*)\)", text):  # one byte of an address
            return self.initial_value(masked[2], "u64") >> 4 * (len(masked[1]) - 2) & 0xFF
        name, _, offset = text.removeprefix("generic(").replace(")", "").partition("+")
        return self.generic_address(name) + int(offset or 0)

"""An instruction form: an opcode with its operands' widths, and the native handler that runs it.

A handler is `void handler(op, registers, lanes, machine)`. It reads whole 32-lane registers,
computes all lanes at once, and writes back those in the mask `lanes`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from toolkit.emulator.instructions.vectors import Code, Value
from toolkit.emulator.layout import LANES, MACHINE, OP, Access, Kind, offset_of
from toolkit.emulator.ptx import type_bits

TYPE = re.compile(r"pred|[bus](8|16|32|64)|f(16|32|64)|b?f16x2|bf16|tf32")

# For each operand, the width of each of its registers: 0 for a literal, -1 for `!predicate`.
Shape = tuple[tuple[int, ...], ...]


class UnsupportedError(Exception):
    """The emulator has no handler for this form."""


class Memory(NamedTuple):
    """The access that the runtime checks and resolves before it calls the handler."""

    access: Access
    operand: int
    size: int
    lanes: int = -1


class Form:
    def __init__(self, opcode: str, shape: Shape) -> None:
        self.name, *parts = opcode.split(".")
        self.types = [part for part in parts if TYPE.fullmatch(part)]
        self.modifiers = [part for part in parts if not TYPE.fullmatch(part)]
        self.shape = shape
        self.code = Code()
        self.read_as: dict[int, str] = {}  # by flat operand number
        self.results: dict[int, Value] = {}
        self.kind = Kind.COMPUTE
        self.memory: Memory | None = None
        self.members: int | None = None  # the flat number of the operand that holds a member mask
        self.whole_warp = False
        self.flops = 0  # a lane
        self.handler = 0

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    @property
    def type(self) -> str:
        return self.types[-1]

    def choice(self, options: str) -> str:
        """The first modifier that is among `options`, or the empty string."""
        return next((each for each in self.modifiers if each in options.split()), "")

    def number(self, operand: int, element: int = 0) -> int:
        if element >= len(self.shape[operand]):
            raise UnsupportedError
        return sum(map(len, self.shape[: operand % len(self.shape)])) + element

    def op_field(self, name: str, offset: int = 0) -> str:
        return self.code.pointer("%op", offset_of(OP, name) + offset)

    def machine_field(self, name: str, offset: int = 0) -> str:
        return self.code.pointer("%machine", offset_of(MACHINE, name) + offset)

    def slot(self, number: int) -> str:
        offset = self.code.assign(f"load i32, ptr {self.op_field('operands', 4 * number)}")
        return self.code.pointer("%registers", self.code.assign(f"zext i32 {offset} to i64"))

    def lane_mask(self) -> Value:
        """The active lanes, as one 32-bit element."""
        return Value(self.code, self.code.assign("bitcast i32 %lanes to <1 x i32>"), "u32", 1)

    def active(self) -> Value:
        return unpack_mask(self.lane_mask())

    def read_mask(self, operand: int) -> Value:
        """A predicate as it is stored: one 32-bit element, with a bit a lane."""
        number = self.number(operand)
        self.read_as[number] = "pred"
        mask = self.code.load(self.slot(number), "u32", 1)
        return ~mask if self.shape[operand][0] < 0 else mask

    def read(self, operand: int, type: str = "", element: int = 0) -> Value:
        """An operand as `type`. Types that LLVM lacks (bf16, pairs) come as unsigned bits."""
        type = type or self.type
        if type == "pred":
            return unpack_mask(self.read_mask(operand))
        number, bits = self.number(operand, element), type_bits(type)
        self.read_as[number] = type
        stored_bits = self.shape[operand][element] or bits
        if stored_bits < bits:
            raise UnsupportedError
        value = self.code.load(self.slot(number), f"u{stored_bits}").to(f"u{bits}")
        return value.view(type) if type[0] == "s" or type in ("f32", "f64") else value

    def read_all(self, operand: int, type: str = "") -> list[Value]:
        return [self.read(operand, type, element) for element in range(len(self.shape[operand]))]

    def sources(self) -> list[Value]:
        return [self.read(operand) for operand in range(1, len(self.shape))]

    def write(self, value: Value, element: int = 0, operand: int = 0) -> None:
        """Set a destination. A predicate may be given as a mask; a narrow value is extended."""
        number, stored_bits = self.number(operand, element), self.shape[operand][element]
        if stored_bits == 0:  # the sink, `_`
            return
        if (stored_bits == 1) != (value.bits == 1 or value.lanes == 1):
            raise UnsupportedError
        if stored_bits == 1:
            self.results[number] = value.view("u32")
            return
        if value.is_float or value.lanes != LANES:
            value = value.view(f"u{value.bits * value.lanes // LANES}")
        self.results[number] = value.to(f"u{stored_bits}")

    def write_all(self, values: list[Value]) -> None:
        if len(values) != len(self.shape[0]):
            raise UnsupportedError
        for element, value in enumerate(values):
            self.write(value, element)

    def finish(self) -> str:
        """The handler's LLVM IR. Results are stored last, so they may share a source's slot."""
        code, lanes = self.code, self.lane_mask()
        stores = [(self.slot(number), value) for number, value in self.results.items()]
        code.lines += [
            "%everyone = icmp eq i32 %lanes, -1",
            "br i1 %everyone, label %whole, label %partial",
            "whole:",
        ]
        for slot, value in stores:
            code.store(slot, value)
        code.lines += ["ret void", "partial:"]
        for slot, value in stores:
            # Volatile keeps this a blend; LLVM would make it a masked store, which is slow on AMD processors.
            old = code.load(slot, value.type, value.lanes, volatile=True)
            if value.lanes == 1:
                code.store(slot, (value & lanes) | (old & ~lanes))
            else:
                code.store(slot, old.replace(unpack_mask(lanes, value.bits), value))
        header = "define void @HANDLER(ptr %op, ptr %registers, i32 %lanes, ptr %machine) nounwind {"
        return "\n".join([*code.declarations, header, "entry:", *code.lines, "ret void", "}"])


def unpack_mask(mask: Value, for_bits: int = 32) -> Value:
    """A predicate a lane from a bit a lane, computed at the width where it will be used."""
    if for_bits < 32:
        return mask.view("u1")
    bit_of_lane = mask.code.sequence((1 << lane for lane in range(LANES)), f"u{for_bits}")
    return (mask.to(f"u{for_bits}").broadcast() & bit_of_lane).equals(bit_of_lane)


Semantics = Callable[[Form], None]
SEMANTICS: dict[tuple[str, bool], tuple[Semantics, re.Pattern[str]]] = {}


def instruction(names: str, modifiers: str = "", floating: bool | None = None) -> Callable[[Semantics], Semantics]:
    """Register what instructions do. `modifiers` lists, as patterns, all that are understood."""

    def register(semantics: Semantics) -> Semantics:
        for name in names.split():
            for is_float in (False, True) if floating is None else (floating,):
                SEMANTICS[name, is_float] = semantics, re.compile("|".join(modifiers.split()))
        return semantics

    return register


def is_float_type(type: str) -> bool:
    return "f" in type


def describe(opcode: str, shape: Shape) -> Form:
    form = Form(opcode, shape)
    try:
        semantics, understood = SEMANTICS[form.name, any(map(is_float_type, form.types))]
        if not all(understood.fullmatch(modifier) for modifier in form.modifiers):
            raise UnsupportedError
        semantics(form)
    except (LookupError, ValueError, TypeError) as error:  # the wrong operands or types
        raise UnsupportedError from error
    return form

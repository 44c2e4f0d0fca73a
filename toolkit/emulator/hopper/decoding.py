"""Reads Hopper's instructions into steps: an `Action`, and its operands in the order that the runtime expects."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from toolkit.emulator.hopper.layout import CHUNK, MAX_SUMS, QUEUE, Action
from toolkit.emulator.hopper.multiplying import product_handler
from toolkit.emulator.instructions import UnsupportedError
from toolkit.emulator.layout import LANES, WINDOW_BASE, Access
from toolkit.emulator.ptx import Address, Instruction, Literal, Operand, Register, Scalar, type_bits
from toolkit.emulator.variables import Variables, literal_bits

ZERO, ONE = Literal("0"), Literal("1")
SCOPE = r"(\.(release|acquire))?(\.(cta|cluster))?"
SHARED = r"\.shared(::cta|::cluster)?"  # with no `mapa`, an address in the cluster is the block's own
MBARRIER = rf"{SCOPE}(?P<shared>{SHARED})?\.b64"
BULK = r"cp\.async\.bulk(\.tensor\.(?P<rank>[1-5])d)?"
HINT = r"(\.L2::cache_hint)?"


@dataclass
class Step:
    instruction: Instruction
    variables: Variables
    action: Action = Action.FENCE_PROXY
    preparation: list[Instruction] = field(default_factory=list)
    sources: list[tuple[Scalar, str]] = field(default_factory=list)  # each with its type
    result: Register | None = None
    accumulators: list[Register] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)  # of `layout.STEP`
    access: Access = Access.READ
    whole_warp: bool = False
    flops: int = 0  # a lane

    @property
    def size(self) -> int:
        """Of each access, in bytes."""
        return 8 if self.instruction.name == "mbarrier" else CHUNK

    def scalars(self, position: int) -> list[Scalar]:
        operand = self.instruction.operands[position]
        if isinstance(operand, Address):
            raise UnsupportedError
        return operand

    def add(self, scalar: Scalar, type: str = "u32") -> None:
        if isinstance(scalar, Register) and (scalar.bits != type_bits(type) or scalar.negated):
            raise UnsupportedError
        self.sources.append((scalar, type))

    def prepare(self, opcode: str, type: str, *sources: Scalar) -> None:
        """Add an operand that an ordinary instruction works out."""
        register = Register(f"operand {len(self.sources)} as {type}", type_bits(type))
        operands: list[Operand] = [[scalar] for scalar in (register, *sources)]
        self.preparation.append(Instruction(opcode, operands, self.instruction.site))
        self.add(register, type)

    def add_address(self, position: int, is_shared: bool) -> None:
        """As a generic address."""
        address = self.instruction.operands[position]
        if not isinstance(address, Address):
            raise UnsupportedError
        base = address.base
        variable = self.variables.module.variables.get(base.text) if isinstance(base, Literal) else None
        is_shared |= variable is not None and variable.space == "shared"
        offset = Literal(str(address.offset + WINDOW_BASE * is_shared))
        if isinstance(base, Register) and base.bits == 32:
            self.prepare("mad.wide.u32", "u64", base, ONE, offset)
        else:
            self.prepare("add.s64", "u64", base, offset)

    def set_result(self, bits: int) -> None:
        result = self.scalars(0)[0]
        if result != Literal("_"):
            if not isinstance(result, Register) or result.bits != bits:
                raise UnsupportedError
            self.result = result

    def number(self, position: int, allowed: range) -> int:
        """An operand that must be written out."""
        scalar = self.scalars(position)[0]
        bits = literal_bits(scalar.text, "u32") if isinstance(scalar, Literal) else None
        if bits is None or (value := bits - (bits >> 31 << 32)) not in allowed:
            raise UnsupportedError
        return value


Reader = Callable[[Step, re.Match[str]], None]
READERS: list[tuple[re.Pattern[str], Action, Reader]] = []
NAMES = ("mbarrier.", "cp.async.bulk.", "wgmma.", "setmaxnreg.", "fence.proxy.async")


def reads(pattern: str, action: Action) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.append((re.compile(pattern), action, reader))
        return reader

    return register


def decode(instruction: Instruction, variables: Variables) -> Step | None:
    """None for an ordinary instruction."""
    if not instruction.opcode.startswith(NAMES):
        return None
    for pattern, action, reader in READERS:
        if found := pattern.fullmatch(instruction.opcode):
            step = Step(instruction, variables, action, whole_warp=".aligned" in instruction.opcode)
            reader(step, found)
            return step
    raise UnsupportedError


@reads(r"cp\.async\.bulk\.commit_group", Action.COMMIT_STORES)
@reads(r"wgmma\.fence\.sync\.aligned", Action.FENCE_PRODUCTS)
@reads(r"wgmma\.commit_group\.sync\.aligned", Action.COMMIT_PRODUCTS)
@reads(rf"fence\.proxy\.async({SHARED}|\.global)?", Action.FENCE_PROXY)
def _no_operands(step: Step, found: re.Match[str]) -> None:
    step.fields["count"] = not found[0].endswith(".global")  # whether a fence covers shared memory


@reads(r"cp\.async\.bulk\.wait_group\.read", Action.WAIT_READS)
@reads(r"cp\.async\.bulk\.wait_group", Action.WAIT_STORES)
@reads(r"wgmma\.wait_group\.sync\.aligned", Action.WAIT_PRODUCTS)
def _wait(step: Step, found: re.Match[str]) -> None:
    step.fields["count"] = step.number(0, range(QUEUE))


@reads(r"setmaxnreg\.inc\.sync\.aligned\.u32", Action.GROW_REGISTERS)
@reads(r"setmaxnreg\.dec\.sync\.aligned\.u32", Action.SHRINK_REGISTERS)
def _set_registers(step: Step, found: re.Match[str]) -> None:
    step.fields["count"] = step.number(0, range(24, 257, 8))


@reads(rf"mbarrier\.init{MBARRIER}", Action.INITIALIZE)
@reads(rf"mbarrier\.inval{MBARRIER}", Action.INVALIDATE)
def _initialize(step: Step, found: re.Match[str]) -> None:
    step.add_address(0, bool(found["shared"]))
    step.add(step.scalars(1)[0] if step.action == Action.INITIALIZE else ZERO)


@reads(rf"mbarrier\.arrive(?P<expects>\.expect_tx)?(\.noComplete)?{MBARRIER}", Action.ARRIVE)
def _arrive(step: Step, found: re.Match[str]) -> None:
    step.set_result(64)
    step.add_address(1, bool(found["shared"]))
    given = step.scalars(2)[0] if found["expects"] or len(step.instruction.operands) > 2 else ONE
    step.add(ONE if found["expects"] else given)
    step.add(given if found["expects"] else ZERO)


@reads(rf"mbarrier\.expect_tx(\.relaxed)?{MBARRIER}", Action.ARRIVE)
def _expect(step: Step, found: re.Match[str]) -> None:
    step.add_address(0, bool(found["shared"]))
    step.add(ZERO)
    step.add(step.scalars(1)[0])


@reads(rf"mbarrier\.(try|test)_wait(?P<parity>\.parity)?{MBARRIER}", Action.TRY_WAIT)
def _try_wait(step: Step, found: re.Match[str]) -> None:
    step.set_result(1)
    step.add_address(1, bool(found["shared"]))
    if found["parity"]:
        step.add(step.scalars(2)[0])
    else:  # the state that an arrival returns is the number of its phase
        step.prepare("cvt.u32.u64", "u32", step.scalars(2)[0])


@reads(rf"{BULK}{SHARED}\.global(\.tile)?\.mbarrier::complete_tx::bytes{HINT}", Action.LOAD)
@reads(rf"{BULK}\.global\.shared::cta(\.tile)?\.bulk_group{HINT}", Action.STORE)
def _copy(step: Step, found: re.Match[str]) -> None:
    rank, is_load = int(found["rank"] or 0), step.action == Action.LOAD
    shared, other, sizes = (0, 1, 2) if is_load else (2, 0, 1) if rank else (1, 0, 2)
    step.add_address(shared, is_shared=True)
    step.add_address(other, is_shared=False)
    if is_load:
        step.add_address(3, is_shared=True)
    else:
        step.add(ZERO, "u64")
    if len(step.scalars(sizes)) != max(rank, 1):
        raise UnsupportedError
    for scalar in step.scalars(sizes):
        step.add(scalar)
    step.fields["count"], step.access = rank, Access.READ if is_load else Access.WRITE  # of global memory


@reads(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)(k16\.f(?:16|32)\.f16|k16\.f32\.bf16|k8\.f32\.tf32)\.(\w+)",
    Action.MULTIPLY,
)
def _multiply(step: Step, found: re.Match[str]) -> None:
    columns, (depth, sum_type, type) = int(found[1]), found[2][1:].split(".")
    sums, a = step.scalars(0), step.scalars(1)
    step.accumulators = [each for each in sums if isinstance(each, Register) and each.bits == 32]
    in_registers, count = len(a) == 4, columns * type_bits(sum_type) // 64
    transposes = [step.number(position, range(2)) for position in range(6, len(step.instruction.operands))]
    is_valid = type == found[3] and columns in range(8, 2 * MAX_SUMS + 1, 8) and len(a) in (1, 4)
    is_valid &= len(transposes) == (0 if type == "tf32" else 2 - in_registers)
    if not is_valid or not len(sums) == len(set(step.accumulators)) == count:
        raise UnsupportedError
    a_transposed, b_transposed = [0, 0, *transposes][-2:]
    step.add(step.scalars(3)[0], "pred")
    step.add(step.scalars(2)[0], "u64")
    for scalar in a:
        step.add(scalar, "u32" if in_registers else "u64")
    negates = step.number(4, range(-1, 2, 2)) != step.number(5, range(-1, 2, 2))
    step.flops = 2 * 16 * columns * int(depth) // LANES
    step.fields = {
        "count": count,
        "tiles": columns // 8,
        "a_in_registers": in_registers,
        "a_transposed": a_transposed,
        "b_transposed": b_transposed,
        "handler": product_handler(type, sum_type, a_transposed, b_transposed, negates),
    }


def shared_arrays(instructions: list[Instruction], variables: Variables) -> list[str]:
    """Those that the instructions name, in the order of their declarations."""
    operands = (operand for instruction in instructions for operand in instruction.operands)
    named = {scalar[0] for each in operands for scalar in ([each.base] if isinstance(each, Address) else each)}
    return [name for name, each in variables.module.variables.items() if each.space == "shared" and name in named]


def copied_register(instruction: Instruction) -> tuple[Register, Register] | None:
    """The destination and the source, if the instruction only copies a 32-bit register."""
    match instruction.name, instruction.operands:
        case "mov", [[Register(bits=32) as destination], [Register(bits=32) as source]]:
            return destination, source
    return None


def watched_registers(steps: list[Step], instructions: list[Instruction]) -> list[Register]:
    """The products' accumulators and A operands, and every register that they may be copied to."""
    products = [step for step in steps if step.action == Action.MULTIPLY]
    copies = defaultdict(list)
    for destination, source in filter(None, map(copied_register, instructions if products else [])):
        copies[source].append(destination)
    waiting = [register for step in products for register in step.accumulators]
    waiting += [
        each for step in products for each, type in step.sources if isinstance(each, Register) and type == "u32"
    ]
    found: dict[Register, None] = {}
    while waiting:
        if (register := waiting.pop()) not in found:
            found[register] = None
            waiting += copies[register]
    return list(found)

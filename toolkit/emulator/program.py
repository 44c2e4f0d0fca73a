"""Translates a PTX kernel into ops: records that each name a native handler and its registers.

Only the handlers are compiled, once for all kernels, so even a large kernel is ready in a moment.
"""

import functools
from dataclasses import dataclass

import numpy as np

from toolkit.emulator import native, ptx
from toolkit.emulator.dataflow import Dataflow, dataflow_of, encode_dataflow
from toolkit.emulator.flow import Block, lay_out
from toolkit.emulator.hopper import architectures, decoding
from toolkit.emulator.hopper.tables import Tables, make_tables
from toolkit.emulator.instructions import Form, Shape, UnsupportedError, describe
from toolkit.emulator.layout import ALL_LANES, MAX_OPERANDS, NONE, OP, WINDOW_BASE, Access, Kind, Space
from toolkit.emulator.lowering import lower
from toolkit.emulator.ptx import Address, Function, Instruction, Literal, Register, Scalar
from toolkit.emulator.registers import SPECIAL_REGISTERS, RegisterFile
from toolkit.emulator.variables import SPACES, Variables, literal_bits
from toolkit.jit import compiling
from toolkit.jit.errors import KernelError
from toolkit.jit.sites import where

CONTROL = {
    "ret": Kind.EXIT,
    "exit": Kind.EXIT,
    "trap": Kind.TRAP,
    "brkpt": Kind.TRAP,
    "__assertfail": Kind.TRAP,
    "vprintf": Kind.PRINT,
    "cp.async.commit_group": Kind.COMMIT_COPIES,
    "cp.async.wait_group": Kind.WAIT_COPIES,
}
SELF_ORDERED = {"volatile", "relaxed", "acquire", "release", "acq_rel"}
FENCING = {"membar", "fence", "acquire", "release", "acq_rel"}
IDEMPOTENT = "min max and or cas exch"
LARGEST_GRANULE = 16


@dataclass(frozen=True, eq=False)
class Program:
    ptx: str
    kernel: Function
    variables: Variables
    ops: np.ndarray
    constants: np.ndarray
    register_bytes: int
    instructions: list[Instruction]  # by op; this and the next two are for messages and counts
    is_counted: np.ndarray
    flops: np.ndarray
    dataflow: np.ndarray | None  # by op, if the kernel has shuffles
    hopper: Tables | None  # if it has asynchronous instructions, mbarriers or named barriers
    newer_instructions: list[Instruction]  # one of each kind that only some architectures have

    @functools.cached_property
    def has_warp_instructions(self) -> bool:
        return bool((self.ops["members"] != NONE).any())

    @functools.cached_property
    def has_locks(self) -> bool:
        return bool(self.ops["fences"].any())

    def granule_shift(self, space: Space) -> int:
        """log2 of the smallest store to a space."""
        ops = self.ops
        stores = ops["size"][(ops["access"] != Access.READ) & np.isin(ops["space"], (space, Space.GENERIC))]
        return int(stores.min(initial=LARGEST_GRANULE)).bit_length() - 1


@functools.lru_cache(maxsize=64)
def translate(text: str) -> Program:
    module = ptx.parse(text)
    if len(module.kernels) != 1:
        names = [kernel.name for kernel in module.kernels]
        raise ValueError(f"the PTX has {len(names)} kernels {names}; wanted exactly one .entry")
    with compiling.announce(f"{module.kernels[0].name} for the emulator"), native.compile_lock:
        return _Translator(module, module.kernels[0]).translate(text)


@functools.cache
def _compiled_form(opcode: str, shape: Shape) -> Form:
    form = describe(opcode, shape)
    if sum(map(len, shape)) > MAX_OPERANDS:
        raise UnsupportedError
    if form.kind in (Kind.COMPUTE, Kind.MEMORY):
        form.handler = native.load_handler(form.finish())
    return form


def _width(scalar: Scalar) -> int:
    if isinstance(scalar, Register):
        return -1 if scalar.negated else scalar.bits
    return 32 if scalar.text in SPECIAL_REGISTERS else 0


Slot = int | Register  # a register's slot is known only once every op has been seen


class _Translator:
    def __init__(self, module: ptx.Module, kernel: ptx.Function) -> None:
        self.kernel = kernel
        self.blocks = lay_out(module, kernel)
        self.variables = Variables(module, kernel)
        self.registers = RegisterFile()
        self.ops: list[dict[str, Slot]] = []
        self.operands: list[list[Slot]] = []
        self.instructions: list[Instruction] = []
        self.is_counted: list[bool] = []
        self.flops: list[int] = []
        self.dataflow: list[Dataflow] = []
        self.words: list[set[str]] = []  # of each op's opcode
        self.starts: dict[Block, int] = {}
        self.jumps: dict[int, Block] = {}
        self.steps: list[decoding.Step] = []

    def translate(self, text: str) -> Program:
        written = [instruction for block in self.blocks for instruction in block.instructions]
        newer = architectures.newer_instructions(written)
        if newer:
            self.variables.lay_out_shared(decoding.shared_arrays(written, self.variables))
        for block, next_block in zip(self.blocks, [*self.blocks[1:], None], strict=True):
            self.starts[block] = len(self.ops)
            for instruction in block.instructions:
                self.add_instruction(instruction)
            self.add_branches(block, next_block)
        for pc, block in self.jumps.items():
            self.ops[pc]["target"] = self.starts[block]
        self.mark_unordered_accesses()
        run = 0
        for op, instruction in zip(reversed(self.ops), reversed(self.instructions), strict=True):
            is_plain = op["kind"] == Kind.COMPUTE and not (op.keys() & {"members", "fences"} or instruction.guard)
            run = op["run"] = run + 1 if is_plain else 0
        watched = decoding.watched_registers(self.steps, self.instructions)
        for register in watched:
            self.registers.pin(register)
        self.registers.allocate()
        ops, tables = self.encode(), None
        if self.steps or ops["is_named"].any():
            uses = zip(self.instructions, self.operands, self.dataflow, strict=True)
            tables = make_tables(text, self.kernel, ops, self.steps, watched, self.registers.slots, uses)
        return Program(
            text,
            self.kernel,
            self.variables,
            ops,
            np.frombuffer(self.registers.constants, np.uint8),
            self.registers.size,
            self.instructions,
            np.array(self.is_counted),
            np.array(self.flops),
            encode_dataflow(self.dataflow),
            tables,
            newer,
        )

    def mark_unordered_accesses(self) -> None:
        """Tell the sanitizer which accesses need no barrier between them."""
        everything = set().union(*self.words)
        has_locks = everything & FENCING and everything & {"atom", "red", *SELF_ORDERED}
        precedes_idempotent = False
        for op, words in zip(reversed(self.ops), reversed(self.words), strict=True):
            if has_locks and words & FENCING:  # a fence orders nothing without an atomic or volatile access
                op["fences"] = True
            if op.get("access") == Access.ATOMIC:
                precedes_idempotent |= bool(op["idempotent"])
            elif op.get("access") == Access.READ:
                op["idempotent"] = precedes_idempotent

    def add_instruction(self, instruction: Instruction) -> None:
        try:
            if hopper_step := decoding.decode(instruction, self.variables):
                self.add_step(instruction, hopper_step)
                return
            for index, step in enumerate(lower(instruction, self.variables)):
                kind = CONTROL.get(step.opcode.removesuffix(".uni"))
                op = self.add_op(step, is_counted=index == 0)
                if kind is None:
                    self.decode(step, op)
                else:
                    op["kind"] = kind
                if kind == Kind.WAIT_COPIES:
                    op["target"] = int(step.scalar(0)[0])
                if kind == Kind.PRINT:
                    self.variables.address(str(step.scalar(0)[0]))
        except (UnsupportedError, IndexError) as error:
            raise KernelError(
                f"{where(instruction.site)}: the emulator does not know the instruction `{instruction.opcode}`, "
                "or not with these operands"
            ) from error

    def add_step(self, instruction: Instruction, step: decoding.Step) -> None:
        """An op for `runtime/hopper`, after those that work out its operands. Its first operand is its result."""
        for each in step.preparation:
            self.decode(each, self.add_op(each, is_counted=False))
        op = self.add_op(instruction, is_counted=True)
        op["kind"], op["target"], op["access"], op["size"] = Kind.HOPPER, len(self.steps), step.access, step.size
        if step.whole_warp:
            op["members"] = self.registers.constant(ALL_LANES, 32)
        sources = [self.source(scalar, type, instruction) for scalar, type in step.sources]
        for register in step.accumulators:
            self.use(register)
        result = self.use(step.result, overwrites=instruction.guard is None) if step.result else NONE
        self.operands[-1], self.flops[-1] = [result, *sources], step.flops
        read = (2 << len(sources)) - 2
        self.dataflow[-1] = self.dataflow[-1]._replace(sources=read, results=int(step.result is not None))
        self.words[-1] = {instruction.name} & {"mbarrier"}  # its `acquire` or `fence` is no sign of a lock
        self.steps.append(step)

    def add_op(self, instruction: Instruction, is_counted: bool) -> dict[str, Slot]:
        guard = instruction.guard
        op: dict[str, Slot] = {"guard": self.use(guard) if guard else self.registers.constant(1, 1)}
        if guard and guard.negated:
            op["guard_flip"] = -1
        self.ops.append(op)
        self.operands.append([])
        self.instructions.append(instruction)
        self.is_counted.append(is_counted)
        self.flops.append(0)
        self.dataflow.append(Dataflow(is_guarded=guard is not None))
        self.words.append(set(instruction.opcode.split(".")))
        return op

    def add_branches(self, block: Block, next_block: Block | None) -> None:
        branch = block.branch
        if branch and block.taken and (branch.guard or block.taken is not next_block):
            self.add_jump(branch, block.taken, is_counted=True)
        if block.following and block.following is not next_block:
            site = self.instructions[-1].site if self.instructions else ()
            op = self.add_jump(Instruction("bra", [], site), block.following, is_counted=False)
            loop = self.words[self.starts[block.following] :] if block.closes_loop else []
            signs = {"atom", *SELF_ORDERED} | (set() if {"mbarrier"} in loop else {"nanosleep"})
            if any(words & signs for words in loop):
                op["kind"] = Kind.POLL

    def add_jump(self, branch: Instruction, target: Block, is_counted: bool) -> dict[str, Slot]:
        self.jumps[len(self.ops)] = target
        op = self.add_op(branch, is_counted)
        op["kind"] = Kind.BRANCH
        return op

    def use(self, register: Register, overwrites: bool = False) -> Register:
        self.registers.note(register, len(self.starts), len(self.ops), overwrites)
        return register

    def decode(self, instruction: Instruction, op: dict[str, Slot]) -> None:
        groups = [[operand.base] if isinstance(operand, Address) else operand for operand in instruction.operands]
        form = _compiled_form(instruction.opcode, tuple(tuple(map(_width, group)) for group in groups))
        scalars = [scalar for group in groups for scalar in group]
        slots: list[Slot] = [0] * len(scalars)
        for number, type in form.read_as.items():
            slots[number] = self.source(scalars[number], type, instruction)
        op["handler"], op["kind"] = form.handler, form.kind
        if form.memory:
            self.decode_access(instruction, form, op)
        elif form.name == "ld_argument":
            op["offset"] = self.argument_offset(instruction, form)
        elif form.kind in (Kind.BARRIER, Kind.BARRIER_ARRIVE):
            op["is_named"] = "red" not in form and scalars[1] != Literal("0")
        if form.members is not None:
            op["members"] = slots[form.members]
        elif form.whole_warp:
            op["members"] = self.registers.constant(ALL_LANES, 32)
        for number in form.results:
            destination = scalars[number]
            if not isinstance(destination, Register):
                raise UnsupportedError
            slots[number] = self.use(destination, overwrites=instruction.guard is None)
        self.operands[-1], self.flops[-1] = slots, form.flops
        self.dataflow[-1] = dataflow_of(form, is_guarded=instruction.guard is not None)

    def source(self, scalar: Scalar, type: str, instruction: Instruction) -> Slot:
        if isinstance(scalar, Register):
            return self.use(scalar)
        if scalar.text in SPECIAL_REGISTERS:
            return self.registers.special(scalar.text)
        bits = ptx.type_bits(type)
        value = literal_bits("32" if scalar.text == "WARP_SZ" else scalar.text, type)
        if value is None:
            if scalar.text not in self.variables.module.variables:
                raise KernelError(f"{where(instruction.site)}: the emulator does not know `{scalar.text}`")
            value = (self.variables.address(scalar.text) + scalar.offset) % (1 << bits)
        return self.registers.constant(value, bits)

    def decode_access(self, instruction: Instruction, form: Form, op: dict[str, Slot]) -> None:
        assert form.memory is not None
        address = instruction.operands[form.memory.operand]
        if not isinstance(address, Address) or _width(address.base) not in (0, 32, 64):
            raise UnsupportedError
        base, offset = address
        named = [modifier.partition("::")[0] for modifier in form.modifiers]
        space = next((SPACES[name] for name in named if name in SPACES), Space.GENERIC)
        variable = self.variables.module.variables.get(base.text) if isinstance(base, Literal) else None
        if space in (Space.SHARED, Space.LOCAL) or (variable and variable.space in ("shared", "local")):
            offset += WINDOW_BASE
        op["base"], op["wide"] = self.source(base, "u64", instruction), _width(base) != 32
        op["offset"], op["space"] = offset, Space.LOCAL if "param" in named else space
        op["access"], op["size"], op["lanes"] = form.memory.access, form.memory.size, form.memory.lanes
        if form.memory.access == Access.ATOMIC:
            op["idempotent"], op["exchanges"] = bool(form.choice(IDEMPOTENT)), bool(form.choice("cas exch"))
        else:
            op["volatile"] = bool(SELF_ORDERED.intersection(form.modifiers))
        if form.name == "copy_in" and len(instruction.operands) > 1:
            op["source_size"] = self.source(instruction.scalar(1), "u32", instruction)

    def argument_offset(self, instruction: Instruction, form: Form) -> int:
        address = instruction.operands[1]
        assert isinstance(address, Address)
        name, offset = address.base[0], address.offset
        size = len(form.shape[0]) * ptx.type_bits(form.type) // 8
        if not 0 <= offset <= (self.variables.module.variables[name].size or 0) - size:
            raise KernelError(f"{where(instruction.site)}: out-of-bounds read of a kernel parameter")
        return self.variables.parameter_offsets[name] + offset

    def encode(self) -> np.ndarray:
        def resolved(slot: Slot) -> int:
            return self.registers.slots[slot.name] if isinstance(slot, Register) else slot

        ops = np.zeros(len(self.ops), OP)
        for field in OP.names or ():
            default = NONE if field in ("members", "source_size") else 0
            if field != "operands":
                ops[field] = [resolved(op.get(field, default)) for op in self.ops]
        ops["operands"] = [[*map(resolved, slots), *[0] * (MAX_OPERANDS - len(slots))] for slots in self.operands]
        return ops

"""Rewrites the few PTX instructions that the runtime carries out in a different shape, or in two steps."""

from toolkit.emulator.hopper.tensor_maps import lower_edit
from toolkit.emulator.ptx import Address, Instruction, Literal, Operand, Register
from toolkit.emulator.variables import Variables, literal_bits

CARRY = Register("carry flag", 32)
SOURCE_SIZE = Register("cp.async source size", 32)


def lower(instruction: Instruction, variables: Variables) -> list[Instruction]:
    """The ops for an instruction. The first of them stands for it in the counts."""
    name, *parts = instruction.opcode.split(".")
    operands = instruction.operands
    steps: list[tuple[str, list[Operand]]]
    if name in ("addc", "subc", "madc") or "cc" in parts:
        steps = [(instruction.opcode, [*operands, [CARRY]])]
    elif name == "ld" and _reads_argument(instruction, variables):
        steps = [(".".join(["ld_argument", *parts]), operands)]
    elif name in ("bar", "barrier") and not {"warp", "cluster"}.intersection(parts):
        steps = _barrier(instruction.opcode, parts, operands)
    elif instruction.opcode == "cp.async.wait_all":
        steps = [("cp.async.commit_group", []), ("cp.async.wait_group", [[Literal("0")]])]
    elif instruction.opcode.startswith(("cp.async.ca.", "cp.async.cg.")):
        steps = _asynchronous_copy(instruction)
    elif name == "tensormap":
        steps = lower_edit(instruction)
    elif instruction.opcode.startswith(("fence.mbarrier_init.", "fence.proxy.tensormap::")):
        steps = [("prefetch", [])]  # nothing to do: both take effect at once here
    else:
        return [instruction]
    return [Instruction(opcode, operands, instruction.site, instruction.guard) for opcode, operands in steps]


def _reads_argument(load: Instruction, variables: Variables) -> bool:
    base = load.scalar(1)
    return (
        isinstance(base, Literal) and base.text in variables.parameter_offsets and isinstance(load.operands[1], Address)
    )


def _barrier(opcode: str, parts: list[str], operands: list[Operand]) -> list[tuple[str, list[Operand]]]:
    everyone: Operand = [Literal("0")]
    if "red" not in parts:
        barrier, *count = operands
        return [(opcode, [barrier, *(count or [everyone]), [Literal("0")]])]
    result, barrier, *count, vote = operands
    predicate = vote.base if isinstance(vote, Address) else vote[0]
    plain = predicate._replace(negated=False) if isinstance(predicate, Register) else predicate
    return [
        (opcode, [barrier, *(count or [everyone]), [plain]]),
        (".".join(["barrier_result", *parts[-2:]]), [result, vote]),
    ]


def _asynchronous_copy(copy: Instruction) -> list[tuple[str, list[Operand]]]:
    destination, source, size, *extras = copy.operands
    if "L2::cache_hint" in copy.opcode:
        extras.pop()
    width = f"bytes{literal_bits(str(copy.scalar(2)[0]), 'u32')}"
    steps: list[tuple[str, list[Operand]]] = []
    if extras and isinstance(ignore := copy.scalar(3), Register) and ignore.bits == 1:
        steps.append(("selp.u32", [[SOURCE_SIZE], [Literal("0")], size, [ignore]]))
        extras = [[SOURCE_SIZE]]
    return [*steps, (f"copy_in.global.{width}", [source, *extras]), (f"copy_out.shared.{width}", [destination])]

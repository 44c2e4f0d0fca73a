"""What a program needs beside its ops if it has Hopper's instructions, mbarriers or named barriers."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from toolkit.emulator.dataflow import Dataflow
from toolkit.emulator.hopper.decoding import Step, copied_register
from toolkit.emulator.hopper.layout import GROUP_WARPS, STEP, WATCH
from toolkit.emulator.layout import LANES, Kind, Space
from toolkit.emulator.ptx import Function, Instruction, Register
from toolkit.jit.limits import round_up

REGISTER_FILE = 65536
REGISTER_UNIT = 8


class Tables(NamedTuple):
    steps: np.ndarray
    watched: np.ndarray  # slots
    watches: np.ndarray  # by op
    sanitized_ops: np.ndarray  # the ops, with those marked that the sanitizer must see
    launch_registers: int


def make_tables(
    ptx: str,
    kernel: Function,
    ops: np.ndarray,
    steps: list[Step],
    watched: list[Register],
    slots: dict[str, int],
    uses: Iterable[tuple[Instruction, list[int | Register], Dataflow]],
) -> Tables:
    table = np.zeros(len(steps), STEP)
    for row, step in zip(table, steps, strict=True):
        for name, value in {"action": step.action, **step.fields}.items():
            row[name] = value
        row["sums"][: len(step.accumulators)] = [slots[register.name] for register in step.accumulators]

    watches, is_watched = np.zeros(len(ops), WATCH), set(watched)
    for pc, (instruction, operands, flow) in enumerate(uses):
        if bits := sum(1 << number for number, operand in enumerate(operands) if operand in is_watched):
            is_move = copied_register(instruction) is not None and bits == 0b11
            watches[pc] = bits & flow.sources, bits & flow.results, is_move

    sanitized = ops.copy()
    may_be_shared = (ops["kind"] == Kind.MEMORY) & np.isin(ops["space"], (Space.SHARED, Space.GENERIC))
    sanitized["is_observed"] = may_be_shared | (watches["reads"] | watches["writes"] != 0)
    runs, run = sanitized["run"], 0
    for pc, is_plain in reversed(list(enumerate(((runs > 0) & (sanitized["is_observed"] == 0)).tolist()))):
        run = runs[pc] = run + 1 if is_plain else 0
    watched_slots = np.array([slots[register.name] for register in watched], np.int32)
    return Tables(table, watched_slots, watches, sanitized, launch_registers(ptx, kernel))


def launch_registers(ptx: str, kernel: Function) -> int:
    """What the assembler gives each thread of a kernel with setmaxnreg: all that its bounds allow.

    0 unless they give the registers, or both the threads and the blocks. The assembler then ignores setmaxnreg.
    """
    if "maxnreg" in kernel.directives:
        return round_up(kernel.directives["maxnreg"][0], REGISTER_UNIT)
    bound = kernel.directives.get("maxntid") or kernel.directives.get("reqntid")
    blocks = re.search(r"\.minnctapersm\s+(\d+)", ptx)
    if not (bound and blocks):
        return 0
    warps = round_up(-(-math.prod(bound) // LANES) * int(blocks[1]), GROUP_WARPS)
    return min(REGISTER_FILE // (warps * LANES) // REGISTER_UNIT * REGISTER_UNIT, 256)

"""Refuses an instruction on an architecture that lacks it, as NVIDIA's assembler does."""

import functools
import re

from toolkit.emulator.ptx import Instruction
from toolkit.jit.errors import KernelError
from toolkit.jit.limits import Architecture, architecture_name
from toolkit.jit.sites import where
from toolkit.jit.target import HOPPER

FIRST_WITH: dict[str, Architecture] = {
    r"wgmma|setmaxnreg|tensormap\.replace": HOPPER,  # and the last
    r"cp\.async\.bulk|stmatrix|elect|tensormap|prefetch.*\.tensormap|fence\.(proxy\.(async|tensormap)|mbarrier_init)": (
        9,
        0,
    ),
    r"mbarrier.*\.(try_wait|expect_tx|cluster)": (9, 0),
    "mbarrier": (8, 0),
}


@functools.cache
def _first_with(opcode: str) -> Architecture | None:
    return next((first for pattern, first in FIRST_WITH.items() if re.match(pattern, opcode)), None)


def newer_instructions(instructions: list[Instruction]) -> list[Instruction]:
    """The first instruction that needs each architecture, the most demanding first."""
    found = {first: each for each in reversed(instructions) if (first := _first_with(each.opcode))}
    return [found[first] for first in sorted(found, reverse=True)]


def check_architecture(instructions: list[Instruction], architecture: Architecture) -> None:
    for instruction in instructions:
        first = _first_with(instruction.opcode)
        if first and (architecture != HOPPER if first == HOPPER else architecture < first):
            raise KernelError(
                f"{where(instruction.site)}: `{instruction.opcode}` needs {architecture_name(first)}"
                f"{'' if first == HOPPER else ' or later'}, and the launch is for {architecture_name(architecture)}; "
                f"pass compute_capability={first}, or use the device emulator:{architecture_name(first)}"
            )

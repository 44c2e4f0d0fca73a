"""While an accumulator is in flight its sums are kept aside, and each of its registers holds a *ticket* for one.

Compilers copy accumulators between a wgmma and its wait, and the assembler removes the copies. A copied ticket is as
good as the first, and the wait exchanges them all. A ticket is a signalling NaN, so arithmetic on it gives NaN.
"""

from toolkit.emulator.hopper.layout import MAX_ACCUMULATORS, MAX_SUMS
from toolkit.emulator.runtime.primitives import native

SIGNATURE, SIGNATURE_SHIFT, ACCUMULATOR_SHIFT, VERSION_SHIFT = 0x7FA0_0000, 21, 16, 7
VERSIONS = 511  # each product on an accumulator makes the next; 0 marks a copy that a later product has outdated


@native
def ticket(accumulator: int, version: int, index: int) -> int:
    return SIGNATURE | accumulator << ACCUMULATOR_SHIFT | version << VERSION_SHIFT | index


@native
def is_ticket(value: int) -> bool:
    return value >> SIGNATURE_SHIFT == SIGNATURE >> SIGNATURE_SHIFT


@native
def ticket_accumulator(value: int) -> int:
    return value >> ACCUMULATOR_SHIFT & (MAX_ACCUMULATORS - 1)


@native
def ticket_index(value: int) -> int:
    return value & (MAX_SUMS - 1)

"""What NVIDIA's hardware allows, from the CUDA programming guide's table of compute capabilities."""

from typing import NamedTuple

Dim3 = tuple[int, int, int]
ComputeCapability = tuple[int, int]
Architecture = ComputeCapability | tuple[int, int, str]
"""What code is compiled for. As in Numba, (9, 0, "a") is sm_90a: sm_90 with the instructions that no later card has."""

KIB = 1024
WARP_SIZE = 32
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_STATIC_SHARED = 48 * KIB
MAX_LOCAL = 512 * KIB
MAX_REGISTERS = 255
REGISTERS_PER_SCHEDULER = 16384
SCHEDULERS = 4


class Multiprocessor(NamedTuple):
    warps: int
    blocks: int
    shared_bytes: int
    shared_bytes_per_block: int

    def blocks_by_shared(self, shared_bytes: int, granule: int = 128) -> int:
        """How many blocks fit by their shared memory. What one block cannot have is reserved for each."""
        reserved = self.shared_bytes - self.shared_bytes_per_block
        return self.shared_bytes // max(round_up(shared_bytes + reserved, granule), 1)


MULTIPROCESSORS = {
    (7, 5): Multiprocessor(32, 16, 64 * KIB, 64 * KIB),
    (8, 0): Multiprocessor(64, 32, 164 * KIB, 163 * KIB),
    (8, 6): Multiprocessor(48, 16, 100 * KIB, 99 * KIB),
    (8, 7): Multiprocessor(48, 16, 164 * KIB, 163 * KIB),
    (8, 9): Multiprocessor(48, 24, 100 * KIB, 99 * KIB),
    (9, 0): Multiprocessor(64, 32, 228 * KIB, 227 * KIB),
    (10, 0): Multiprocessor(64, 32, 228 * KIB, 227 * KIB),
    (12, 0): Multiprocessor(48, 24, 100 * KIB, 99 * KIB),
}


def architecture_name(architecture: Architecture, prefix: str = "sm_") -> str:
    return prefix + "".join(map(str, architecture))


def multiprocessor(compute_capability: Architecture) -> Multiprocessor:
    """The limits of a compute capability, or of the nearest older one that the table has."""
    older = [known for known in MULTIPROCESSORS if known <= compute_capability]
    if not older:
        raise ValueError(f"compute_capability is {compute_capability}; wanted (7, 5) or newer")
    return MULTIPROCESSORS[max(older)]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def warps_by_registers(registers: int) -> int:
    """How many warps fit a multiprocessor, and so one block. Each scheduler has its own registers, in units of 256."""
    return REGISTERS_PER_SCHEDULER // round_up(max(registers, 1) * WARP_SIZE, 256) * SCHEDULERS


def occupancy(threads: int, registers: int, shared_bytes: int, compute_capability: Architecture) -> float:
    """The share of a multiprocessor's warp slots that blocks of this size can fill."""
    limits = multiprocessor(compute_capability)
    warps = -(-threads // WARP_SIZE)
    granule = 128 if compute_capability >= (8, 0) else 256
    blocks = min(
        limits.blocks,
        limits.warps // warps,
        warps_by_registers(registers) // warps,
        limits.blocks_by_shared(shared_bytes, granule),
    )
    return blocks * warps / limits.warps

"""The GPU that kernels are compiled and launched for."""

import functools
from typing import NamedTuple

from toolkit.jit.limits import (
    MAX_BLOCK,
    MAX_GRID,
    MAX_THREADS,
    Architecture,
    ComputeCapability,
    Dim3,
    Multiprocessor,
    architecture_name,
    multiprocessor,
)

HOPPER = (9, 0, "a")
EMULATED_MULTIPROCESSORS = 132
"""An H100 SXM's, for every emulated architecture, so that their launches can be compared."""


class Target(NamedTuple):
    """The architecture decides a kernel's code. Launchers shape their grids and tiles by all the fields."""

    compute_capability: ComputeCapability
    multiprocessors: int
    limits: Multiprocessor
    has_wgmma: bool = False
    """Whether code is compiled for sm_90a, as it is on every Hopper card."""

    @property
    def compiled_for(self) -> Architecture:
        return HOPPER if self.has_wgmma else self.compute_capability

    @property
    def architecture(self) -> str:
        return architecture_name(self.compiled_for)

    def check_launch(self, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        """Raise ValueError for a launch that this GPU would refuse."""
        for name, shape, largest in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            x, y, z = shape
            if not (1 <= x <= largest[0] and 1 <= y <= largest[1] and 1 <= z <= largest[2]):
                raise ValueError(f"{name} is {shape}; wanted sizes from (1, 1, 1) to {largest}")
        threads = block[0] * block[1] * block[2]
        if threads > MAX_THREADS:
            raise ValueError(f"block {block} has {threads} threads; wanted at most {MAX_THREADS}")
        most = self.limits.shared_bytes_per_block
        if not 0 <= shared_bytes <= most:
            raise ValueError(
                f"shared_bytes is {shared_bytes}; wanted 0 to {most} a block, static arrays included, "
                f"on compute capability {self.compute_capability}"
            )


@functools.cache
def emulated_target(architecture: Architecture) -> Target:
    return Target(architecture[:2], EMULATED_MULTIPROCESSORS, multiprocessor(architecture), architecture == HOPPER)

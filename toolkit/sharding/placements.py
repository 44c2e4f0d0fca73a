"""What one mesh axis does with a tensor."""

from __future__ import annotations

import numbers
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Shard:
    """Each device along the mesh axis holds one slice of tensor axis `axis`."""

    axis: int

    def __post_init__(self) -> None:
        if isinstance(self.axis, bool) or not isinstance(self.axis, numbers.Integral):
            raise TypeError(f"axis: got {self.axis!r}, wanted the number of a tensor axis")

    def __repr__(self) -> str:
        return f"Shard({self.axis})"


@dataclass(frozen=True)
class Replicate:
    """Every device along the mesh axis holds the same values."""


@dataclass(frozen=True, repr=False)
class Partial:
    """The tensor is the sum (or the max) of what the devices along the mesh axis hold."""

    reduce: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce not in ("sum", "max"):
            raise ValueError(f"reduce: got {self.reduce!r}, wanted 'sum' or 'max'")

    def __repr__(self) -> str:
        return "Partial()" if self.reduce == "sum" else f"Partial({self.reduce!r})"


Placement = Shard | Replicate | Partial


@dataclass(frozen=True)
class Varying:
    """Inside `shard_map`: each device along the mesh axis has a tensor of its own. Rules never see it."""

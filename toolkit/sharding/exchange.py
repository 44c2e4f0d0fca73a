"""Plans the uneven all-to-all of expert parallelism, in which only the rows that are routed travel.

On the tokens' side, a buffer is [groups, rows, width]: each device holds one group, packed by expert. On the experts'
side it is [groups / devices, devices, more rows, width], where the devices are those along the experts' mesh axis. Each
holds what all of them have for its own experts, packed by expert and then by sender.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from toolkit.sharding.mesh import Mesh
from toolkit.sharding.placements import Partial, Placement, Replicate, Shard
from toolkit.sharding.spec import Spec, piece_bounds


class Run(NamedTuple):
    """Rows that travel together: one sender's rows of one expert."""

    source_row: int
    target_row: int
    rows: int


@dataclass(frozen=True)
class Exchange:
    """One way of the trip. Like a reshard's step, it has a `kind`, a mesh axis `dim`, a `source` and a `target`."""

    dim: int
    at_tokens: Spec
    rows_at_experts: int
    is_return: bool = False
    kind, communicates = "all_to_all", True

    @property
    def mesh(self) -> Mesh:
        return self.at_tokens.mesh

    @property
    def at_experts(self) -> Spec:
        (groups, _, width), mesh = self.at_tokens.shape, self.at_tokens.mesh
        shape = groups // mesh.shape[self.dim], mesh.shape[self.dim], self.rows_at_experts, width
        return Spec.from_placements(shape, mesh, self.at_tokens.placed(self.dim, Shard(1)).placements)

    @property
    def source(self) -> Spec:
        return self.at_experts if self.is_return else self.at_tokens

    @property
    def target(self) -> Spec:
        return self.at_tokens if self.is_return else self.at_experts

    def carrying(self, given: Spec, is_return: bool) -> Exchange:
        """The exchange for a buffer that is placed as `given`. Partial sums travel as they are."""
        placements: list[Placement] = [
            own if own == Shard(0) else other if other == Partial("sum") else Replicate()
            for own, other in zip(self.at_tokens.placements, given.placements, strict=True)
        ]
        spec = Spec.from_placements((*self.at_tokens.shape[:2], given.shape[-1]), given.mesh, placements)
        return Exchange(self.dim, spec, self.rows_at_experts, is_return)

    def bytes_sent(self, itemsize: int, result_itemsize: int) -> int:
        """Over the whole mesh, if the routing is even. A price has no counts to go by."""
        mesh, devices = self.at_tokens.mesh, self.at_tokens.mesh.shape[self.dim]
        return mesh.size * math.prod(self.at_tokens.shape[1:]) * itemsize * (devices - 1) // devices

    def _counts_of(self, counts: np.ndarray, members: Sequence[int]) -> np.ndarray:
        return counts[[self.at_tokens.region(member)[0][0] for member in members]].astype(np.int64)

    def runs(self, counts: np.ndarray, sender: int, receiver: int) -> list[Run]:
        """`counts` is [groups, experts]: each group's rows for each expert."""
        members = self.at_tokens.mesh.group(sender, self.dim)
        own, theirs = (members.index(rank) for rank in ((receiver, sender) if self.is_return else (sender, receiver)))
        table = self._counts_of(counts, members)
        first, experts = piece_bounds(table.shape[1], len(members), theirs)
        block = table[:, first : first + experts]
        at_tokens = table[own, :first].sum() + block[own].cumsum() - block[own]
        at_experts = block.sum(0).cumsum() - block[own:].sum(0)
        ends = (at_experts, at_tokens) if self.is_return else (at_tokens, at_experts)
        return [Run(*each) for each in zip(*(part.tolist() for part in (*ends, block[own])), strict=True) if each[2]]

    def rows_sent(self, counts: np.ndarray) -> np.ndarray:
        """[ranks, devices]: from each rank to each member of its group along the axis. Refuses an overflow."""
        mesh, devices = self.at_tokens.mesh, self.at_tokens.mesh.shape[self.dim]
        padded = np.pad(counts, ((0, 0), (0, -counts.shape[1] % devices)))
        by_group = padded.reshape(len(counts), devices, -1).sum(2)
        sent = self._counts_of(by_group, range(mesh.size)).reshape(*mesh.shape, devices)
        received = sent.swapaxes(self.dim, -1)
        if (most := received.sum(-1).max()) > self.rows_at_experts:
            raise ValueError(
                f"max_imbalance: {most:,} rows go to one device's experts, which have room for "
                f"{self.rows_at_experts:,}; raise it, or give None to make room for the worst case"
            )
        return (received if self.is_return else sent).reshape(mesh.size, devices)

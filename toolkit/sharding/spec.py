"""`Spec`: a global shape and how it lies on a mesh."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Sequence

from toolkit.sharding.mesh import ONE_DEVICE, Mesh
from toolkit.sharding.placements import Partial, Placement, Replicate, Shard, Varying

Shape = tuple[int, ...]
MeshAxes = int | str | Sequence[int | str] | None


def piece_bounds(length: int, pieces: int, index: int) -> tuple[int, int]:
    """Start and length of one piece. Pieces are ceil-sized and the last take what is left: 5 over 4 is 2, 2, 1, 0."""
    full = -(-length // pieces)
    start = min(index * full, length)
    return start, min(full, length - start)


def split_bounds(length: int, counts: Iterable[int]) -> list[tuple[int, int]]:
    """Start and length of every shard of an axis that is split, nested, into each of `counts` pieces."""
    bounds = [(0, length)]
    for count in counts:
        parts = [(start, piece_bounds(size, count, index)) for start, size in bounds for index in range(count)]
        bounds = [(start + offset, size) for start, (offset, size) in parts]
    return bounds


def piece_runs(length: int, pieces: int) -> list[tuple[int, int]]:
    """The pieces' lengths in order, as pairs of a length and how many have it: the cost ignores `pieces`."""
    full = -(-length // pieces)
    count, rest = divmod(length, full) if full else (0, 0)
    runs = [(full, count), (rest, int(rest > 0)), (0, pieces - count - (rest > 0))]
    return [run for run in runs if run[1]]


def same_cuts(first: tuple[int, int], second: tuple[int, int], counts: Sequence[int]) -> bool:
    """Whether two axes, each a length and the size of one of its items, are cut at the same places by `counts`."""
    if not counts:
        return first[0] * first[1] == second[0] * second[1]
    runs = piece_runs(first[0], counts[0]), piece_runs(second[0], counts[0])
    return len(runs[0]) == len(runs[1]) and all(
        repeats == other_repeats and same_cuts((length, first[1]), (other_length, second[1]), counts[1:])
        for (length, repeats), (other_length, other_repeats) in zip(*runs, strict=True)
    )


class Spec:
    """A global shape and how it lies on a mesh.

    `dims_mapping` has an entry for each tensor axis: -1 if it is whole, else the mesh axis (position or name) that
    splits it, or several in mesh order. `partial` lists the mesh axes over which values must still be reduced.
    """

    __slots__ = ("_hash", "_owners", "_regions", "key", "mesh", "placements", "shape", "splits", "varying")

    def __init__(
        self,
        shape: Sequence[int],
        mesh: Mesh,
        dims_mapping: Sequence[MeshAxes],
        partial: Iterable[int | str] = (),
        reduce: str = "sum",
    ) -> None:
        _check_mesh(mesh)
        if len(dims_mapping) != len(shape):
            raise ValueError(
                f"dims_mapping: got {list(dims_mapping)}, wanted one entry for each axis of {tuple(shape)}"
            )
        claims: list[tuple[int, Placement]] = [(mesh.dim(axis), Partial(reduce)) for axis in partial]
        for axis, entry in enumerate(dims_mapping):
            dims = _mesh_dims(mesh, entry)
            if dims != sorted(dims):
                raise ValueError(f"dims_mapping: got {entry!r} for axis {axis}, wanted mesh axes in mesh order")
            claims += [(dim, Shard(axis)) for dim in dims]
        placements: list[Placement] = [Replicate()] * mesh.ndim
        for dim, placement in claims:
            if placements[dim] != Replicate():
                raise ValueError(
                    f"dims_mapping: got mesh axis {mesh.axis_names[dim]!r} as both {placements[dim]} and {placement}, "
                    "wanted each mesh axis used once"
                )
            placements[dim] = placement
        self._set(shape, mesh, placements)

    @classmethod
    def from_placements(cls, shape: Sequence[int], mesh: Mesh, placements: Sequence[Placement]) -> Spec:
        """The Spec with one placement for each mesh axis."""
        _check_mesh(mesh)
        if not isinstance(placements, Sequence) or len(placements) != mesh.ndim:
            raise ValueError(f"placements: got {placements!r}, wanted a list with one for each axis of {mesh}")
        for placement in placements:
            if not isinstance(placement, Placement | Varying):
                raise TypeError(f"placements: got {placement!r}, wanted Shard(axis), Replicate() or Partial()")
        return _spec(tuple(shape), mesh, tuple(placements))

    def _set(self, shape: Sequence[int], mesh: Mesh, placements: Sequence[Placement]) -> None:
        if not all(isinstance(size, numbers.Integral) and size >= 0 for size in shape):
            raise ValueError(f"shape: got {tuple(shape)}, wanted whole numbers of at least 0")
        self.shape: Shape = tuple(int(size) for size in shape)
        self.mesh = mesh
        self.placements = tuple(placements)
        # For each tensor axis, the mesh axes that split it, outermost first.
        split_axes = [placement.axis if isinstance(placement, Shard) else None for placement in placements]
        self.splits = tuple(
            tuple(dim for dim, split in enumerate(split_axes) if split == axis) for axis in range(len(shape))
        )
        self.varying = tuple(dim for dim, each in enumerate(placements) if isinstance(each, Varying))
        self._hash = hash((self.shape, mesh, self.placements))
        self.key = f"{self.shape} {mesh!r} {self.placements}"  # equal for equal Specs, and hashed with no Python call
        # Filled rank by rank, so that a Spec on a large mesh costs no more than one on a small one.
        self._regions: dict[int, tuple[Shape, Shape]] = {}
        self._owners: dict[int, int] = {}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dims_mapping(self) -> list[int | tuple[int, ...]]:
        return [-1 if not dims else dims[0] if len(dims) == 1 else dims for dims in self.splits]

    @property
    def partial(self) -> tuple[int, ...]:
        return tuple(dim for dim, placement in enumerate(self.placements) if isinstance(placement, Partial))

    @property
    def reduce(self) -> str:
        """How the partial mesh axes combine: "sum" or "max"."""
        return "max" if Partial("max") in self.placements else "sum"

    @property
    def has_empty_shard(self) -> bool:
        return any(length == 0 for axis in range(self.ndim) for length, _ in self.shard_lengths(axis))

    def shard_lengths(self, axis: int) -> list[tuple[int, int]]:
        """Pairs of a length that shards have on a tensor axis, and how many have it."""
        runs = [(self.shape[axis], 1)]
        for dim in self.splits[axis]:
            count = self.mesh.shape[dim]
            runs = [(size, times * more) for length, times in runs for size, more in piece_runs(length, count)]
        return runs

    def placed(self, dim: int, placement: Placement) -> Spec:
        """This Spec with another placement on one mesh axis."""
        return _spec(self.shape, self.mesh, (*self.placements[:dim], placement, *self.placements[dim + 1 :]))

    def varied(self, dims: Iterable[int]) -> Spec:
        """This Spec with a tensor of its own for each device along these mesh axes."""
        return functools.reduce(lambda spec, dim: spec.placed(dim, Varying()), dims, self)  # type: ignore[arg-type]

    def replicated_along(self, dims: Iterable[int]) -> Spec:
        return functools.reduce(lambda spec, dim: spec.placed(dim, Replicate()), dims, self)

    def on(self, mesh: Mesh) -> Spec:
        """The same placements, by their axes' names, on a related mesh. Axes that only that has are replicated."""
        if mesh == self.mesh:
            return self
        own = dict(zip(self.mesh.axis_names, self.placements, strict=True))
        own.pop(mesh.stage_axis or "", None)
        own.pop(self.mesh.stage_axis or "", None)
        return _spec(self.shape, mesh, tuple(own.get(name, Replicate()) for name in mesh.axis_names))

    def reduced(self) -> Spec:
        """This Spec with every partial mesh axis replicated."""
        return self.replicated_along(self.partial)

    def region(self, rank: int) -> tuple[Shape, Shape]:
        """The offset and the shape of the block that a rank holds."""
        if rank in self._regions:
            return self._regions[rank]
        coordinates = self.mesh.coordinates(rank)
        offset, shape = [0] * self.ndim, list(self.shape)
        for axis, dims in enumerate(self.splits):
            for dim in dims:
                start, shape[axis] = piece_bounds(shape[axis], self.mesh.shape[dim], coordinates[dim])
                offset[axis] += start
        return self._regions.setdefault(rank, (tuple(offset), tuple(shape)))

    def slices(self, rank: int) -> tuple[slice, ...]:
        """The index of a rank's block in the global array."""
        return tuple(slice(start, start + size) for start, size in zip(*self.region(rank), strict=True))

    def owner(self, rank: int) -> int:
        """The lowest rank that holds a replica of what `rank` holds."""
        if rank not in self._owners:
            axes = zip(self.placements, self.mesh.coordinates(rank), self.mesh.strides, strict=True)
            self._owners[rank] = sum(index * stride for each, index, stride in axes if not isinstance(each, Replicate))
        return self._owners[rank]

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Spec)
            and (self.shape, self.placements, self.mesh) == (other.shape, other.placements, other.mesh)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Spec.from_placements, (self.shape, self.mesh, self.placements)

    def __str__(self) -> str:
        """The short notation: ``[8/dp, 16] partial sum over tp``."""
        names = self.mesh.axis_names
        axes = (
            "/".join([str(size), *(names[dim] for dim in dims)])
            for size, dims in zip(self.shape, self.splits, strict=True)
        )
        text = f"[{', '.join(axes)}]"
        if self.partial:
            text += f" partial {self.reduce} over {', '.join(names[dim] for dim in self.partial)}"
        if self.varying:
            text += f" varying over {', '.join(names[dim] for dim in self.varying)}"
        return text

    def __repr__(self) -> str:
        return f"Spec({self})"


@functools.lru_cache(maxsize=16384)
def _spec(shape: Shape, mesh: Mesh, placements: tuple[Placement, ...]) -> Spec:
    checked: list[Placement] = []
    for placement in placements:
        if isinstance(placement, Shard) and not -len(shape) <= placement.axis < len(shape):
            raise ValueError(f"placements: got {placement}, wanted an axis of shape {shape}")
        checked.append(Shard(int(placement.axis) % len(shape)) if isinstance(placement, Shard) else placement)
    if len({placement for placement in checked if isinstance(placement, Partial)}) > 1:
        raise ValueError(f"placements: got {checked}, wanted partial sums or partial maxima but not both")
    spec = Spec.__new__(Spec)
    spec._set(shape, mesh, checked)
    return spec


@functools.lru_cache(maxsize=4096)
def replicated(shape: Shape, mesh: Mesh = ONE_DEVICE) -> Spec:
    """The Spec of a tensor that every device of the mesh holds whole."""
    return Spec(shape, mesh, [-1] * len(shape))


def _check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh: got {mesh!r}, wanted a Mesh such as Mesh({{'dp': 2}})")


def _mesh_dims(mesh: Mesh, entry: MeshAxes) -> list[int]:
    if isinstance(entry, list | tuple):
        return [mesh.dim(axis) for axis in entry]
    return [] if entry is None or entry == -1 else [mesh.dim(entry)]  # type: ignore[arg-type]

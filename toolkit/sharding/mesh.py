"""A grid of devices with named axes."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence

from toolkit.display import Displayable

_join_job: Callable[[Mesh], Sequence[int]]


def on_mpi_mesh(join_job: Callable[[Mesh], Sequence[int]]) -> None:
    """The seam to `toolkit.comm`: `join_job` checks a new mesh against the job, and gives this process's ranks."""
    global _join_job
    _join_job = join_job


class Mesh(Displayable):
    """A grid of devices, such as ``Mesh({"dp": 2, "tp": 4})``. Ranks fill it in row-major order.

    With ``comm="local"`` this process holds every shard. With ``comm="mpi"`` each MPI rank holds its own.
    ``mesh["tp"]`` is the submesh of some axes, and ``mesh.stage("pp", 1)`` the devices of one pipeline stage.
    """

    root_strides: tuple[int, ...]
    stage_axis: str | None = None
    chunk = -1
    """Of a stage: its place in the pipeline. Chunk c lies at position ``c % size`` of `stage_axis`."""

    def __init__(self, axes: Mapping[str, int], comm: str = "local") -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise ValueError(f"axes: got {axes!r}, wanted names and sizes such as {{'dp': 2, 'tp': 4}}")
        for name, size in axes.items():
            if not isinstance(name, str) or not name:
                raise ValueError(f"axes: got the name {name!r}, wanted a non-empty string")
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
                raise ValueError(f"axes: got size {size!r} for {name!r}, wanted a whole number of at least 1")
        if comm not in ("local", "mpi"):
            raise ValueError(f"comm: got {comm!r}, wanted 'local' or 'mpi'")
        self.root = self.whole = self
        """`root` is the mesh that a submesh or a stage was cut from; `whole` is a stage's mesh with all its stages."""
        self._lay_out({name: int(size) for name, size in axes.items()}, comm)
        self.root_strides, self._first = self.strides, 0
        self.local_ranks: Sequence[int] = _join_job(self) if comm == "mpi" else range(self.size)
        """The ranks whose pieces this process holds: all of them, or under MPI its own, if that is in the mesh."""

    def _lay_out(self, axes: Mapping[str, int], comm: str, *origin: object) -> None:
        self.axis_names, self.shape, self.comm = tuple(axes), tuple(axes.values()), comm
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.strides = tuple(math.prod(self.shape[dim + 1 :]) for dim in range(self.ndim))
        """How far apart the ranks of neighbours are, on each axis."""
        self._key = (self.axis_names, self.shape, comm, *origin)
        self._hash = hash(self._key)

    __iter__ = None  # `__getitem__` takes names, not positions

    def __getitem__(self, axes: str | Sequence[str]) -> Mesh:
        """The devices that differ from this process's only along these axes; in one process, from rank 0.

        A tensor on it counts as replicated along the other axes when it meets one that has them.
        """
        names = (axes,) if isinstance(axes, str) else tuple(axes) if isinstance(axes, list | tuple) else ()
        if not names or not all(name in self.axis_names for name in names) or len(set(names)) < len(names):
            raise KeyError(f"mesh axes: got {axes!r}, wanted distinct names among {self.axis_names}")
        if self.stage_axis is not None and self.stage_axis not in names:
            raise KeyError(f"mesh axes: got {axes!r} of a stage, wanted its axis {self.stage_axis!r} among them")
        return _part(self.root, names, self.stage_axis, self.chunk)

    def stage(self, axis: int | str, chunk: int) -> Mesh:
        """The devices at position ``chunk % size`` of an axis, which has size 1 in the result.

        An op whose inputs lie on several stages runs on the one with the highest `chunk`, and the others are sent.
        """
        if isinstance(chunk, bool) or not isinstance(chunk, numbers.Integral) or chunk < 0:
            raise ValueError(f"chunk: got {chunk!r}, wanted a whole number of at least 0")
        return _part(self.root, self.axis_names, self.axis_names[self.dim(axis)], int(chunk))

    @functools.cached_property
    def members(self) -> tuple[int, ...]:
        """What each rank is called in `root`, and so in the MPI job."""
        found = [self._first]
        for size, stride in zip(self.shape, self.root_strides, strict=True):
            found = [rank + index * stride for rank in found for index in range(size)]
        return tuple(found)

    def nearest(self, other: Mesh, rank: int) -> int:
        """The rank here that agrees with `other`'s `rank` on the axes that both span."""
        place = dict(zip(other.axis_names, other.coordinates(rank), strict=True))
        axes = zip(self.axis_names, self.shape, self.strides, strict=True)
        return sum(place.get(name, 0) % size * stride for name, size, stride in axes)

    def dim(self, axis: int | str) -> int:
        """The position of a mesh axis that is given by name or by position."""
        if isinstance(axis, str) and axis in self.axis_names:
            return self.axis_names.index(axis)
        if isinstance(axis, numbers.Integral) and 0 <= int(axis) < self.ndim:
            return int(axis)
        if not self.ndim:
            raise ValueError(f"mesh axis: got {axis!r}, but there is no mesh: the tensor lies on one device")
        raise ValueError(f"mesh axis: got {axis!r}, wanted one of {self.axis_names} or 0 to {self.ndim - 1}")

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """Where a rank sits on each axis."""
        if not isinstance(rank, int | numbers.Integral) or not 0 <= rank < self.size:
            raise ValueError(f"rank: got {rank!r}, wanted 0 to {self.size - 1} on {self}")
        return tuple([rank // stride % size for stride, size in zip(self.strides, self.shape, strict=True)])

    def group(self, rank: int, axis: int | str) -> tuple[int, ...]:
        """The ranks that a collective over `axis` joins with `rank`, in order along that axis."""
        dim = self.dim(axis)
        stride = self.strides[dim]
        first = rank - self.coordinates(rank)[dim] * stride
        return tuple(range(first, first + stride * self.shape[dim], stride))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickled as its arguments, since the hash of a string differs between processes."""
        if self.root is not self:
            return _part, (self.root, self.axis_names, self.stage_axis, self.chunk)
        return (Mesh, (dict(zip(self.axis_names, self.shape, strict=True)), self.comm)) if self.ndim else "ONE_DEVICE"

    def __repr__(self) -> str:
        if self.stage_axis is not None:
            return f"{self.whole!r}.stage({self.stage_axis!r}, {self.chunk})"
        if self.root is not self:
            return f"{self.root!r}[{', '.join(map(repr, self.axis_names))}]"
        comm = "" if self.comm == "local" else f", comm={self.comm!r}"
        return f"Mesh({dict(zip(self.axis_names, self.shape, strict=True))}{comm})"


@functools.lru_cache(maxsize=4096)
def _part(root: Mesh, names: tuple[str, ...], stage_axis: str | None, chunk: int) -> Mesh:
    if names == root.axis_names and stage_axis is None:
        return root
    part = Mesh.__new__(Mesh)
    part.root, part.stage_axis, part.chunk = root, stage_axis, chunk
    part.whole = part if stage_axis is None else _part(root, names, None, -1)
    sizes = {name: 1 if name == stage_axis else root.shape[root.dim(name)] for name in names}
    part._lay_out(sizes, root.comm, root._key, stage_axis, chunk)
    part.root_strides = tuple(root.strides[root.dim(name)] for name in names)
    own = root.local_ranks[0]
    axes = zip(root.axis_names, root.coordinates(own), root.shape, root.strides, strict=True)
    part._first = sum(
        stride * (chunk % size if name == stage_axis else 0 if name in names else index)
        for name, index, size, stride in axes
    )
    is_here = own in part.members if root.comm == "mpi" else False
    part.local_ranks = range(part.size) if root.comm == "local" else (part.members.index(own),) if is_here else ()
    return part


def common_mesh(meshes: Iterable[Mesh]) -> Mesh | None:
    """Where tensors on these meshes meet: on the last stage, with every axis. None if they have different roots."""
    first, *others = found = list(meshes)
    if any(each.root != first.root for each in others):
        return None
    if len({each.stage_axis for each in found} - {None}) > 1:
        return None
    names = {name for each in found for name in each.axis_names}
    widest = next((each for each in found if len(each.axis_names) == len(names)), first.root)
    last = max(found, key=lambda each: each.chunk)
    return _part(first.root, widest.axis_names, last.stage_axis, last.chunk)


# Where an unsharded tensor lives. It has no axes to place anything on, which users cannot ask of `Mesh`.
ONE_DEVICE = Mesh({"device": 1})
ONE_DEVICE.axis_names = ONE_DEVICE.shape = ONE_DEVICE.strides = ONE_DEVICE.root_strides = ()
ONE_DEVICE.ndim, ONE_DEVICE._key = 0, ((), (), "local")

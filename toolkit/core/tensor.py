"""`Tensor`: a global array, held as one piece for each rank of a mesh."""

from __future__ import annotations

import contextvars
import itertools
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.recording import recorder
from toolkit.core.seams import functions
from toolkit.core.tensor_math import MathMethods
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.display import Displayable
from toolkit.dtypes import FLOATS
from toolkit.sharding import Mesh, Spec
from toolkit.sharding.mesh import ONE_DEVICE
from toolkit.sharding.placements import Placement

clock = itertools.count()
"""Orders tape nodes and the creation of memory."""


class Version:
    """Counts the writes to some memory. Views of that memory share one."""

    __slots__ = ("created", "origin", "writes")

    def __init__(self) -> None:
        self.created, self.writes = next(clock), 0
        self.origin: Any = None  # of a sharded parameter's gathered copy: see `core/sliced.py`


class RunningSum(NamedTuple):
    """A 16-bit gradient of several terms, and their float32 sum, of which it is the rounding."""

    rounded: Any
    total: Any


class LocalSum(NamedTuple):
    """A gradient under `no_sync`: what `.grad` held before, and sums still to be placed, with their terms' dtypes."""

    placed: Any
    sums: tuple[tuple[Any, np.dtype], ...]


def _defers(other: Any) -> bool:
    """By NumPy's convention, `__array_ufunc__ = None` asks for the reflected operator; `SelectedRows` sets it."""
    return getattr(other, "__array_ufunc__", True) is None


def _comparison(relation: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def compare(self: Tensor, other: Any) -> Tensor:
        """Compare element by element, with broadcasting. The result is a tensor of booleans."""
        return functions.compare(relation, *((other, self) if reflected else (self, other)))

    return compare


def _equality(name: str, symbol: str) -> Callable[[Tensor, Any], Any]:
    """Tensors are looked up in lists and dicts, so between two of them `==` asks whether they are one object."""

    def compare(self: Tensor, other: Any) -> Any:
        if not isinstance(other, Tensor):
            is_data = isinstance(other, numbers.Real | np.generic | list | tuple) or hasattr(other, "__dlpack__")
            return getattr(self, name)(other) if is_data else NotImplemented
        if other is not self:
            advice = f"to compare their elements, write a.{name}(b)"
            warnings.warn(f"a {symbol} b asks whether two tensors are one object; {advice}", stacklevel=2)
        return (other is self) == (name == "eq")

    return compare


class Tensor(MathMethods, Displayable):
    """An array on a device, whole or spread over a mesh. Make one with `tk.tensor`, `tk.shard` or `tk.from_local`."""

    __slots__ = (
        *("__weakref__", "_device", "_node", "_output_index", "_pieces", "_requires_grad", "_reshards", "_version"),
        *("_grad", "_is_parameter", "_layer", "_listing", "_sliced", "dtype", "spec"),
    )
    __array_priority__ = 1000  # so that `array + tensor` is ours to answer

    def __init__(
        self, spec: Spec, dtype: np.dtype, device: Device, pieces: Sequence[Array], version: Version | None = None
    ) -> None:
        self.spec, self.dtype = spec, dtype
        self._grad: Any = None
        self._is_parameter = False  # true of a leaf that has asked for a gradient, even once it is frozen
        self._layer = ""  # for the ledger: the layer that owns it, in a model that has a plan
        self._listing: Any = None  # see `nn/ownership.py`
        self._sliced: tuple[str, ...] = ()  # the mesh axes whose splits only store it: see `core/sliced.py`
        self._device = device
        self._pieces = pieces  # one for each rank that this process plays; none on `meta`
        self._version = version or Version()
        self._requires_grad = False
        self._node: Any = None
        self._output_index = 0
        self._reshards: dict[Any, Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return math.prod(self.spec.shape)

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def mesh(self) -> Mesh | None:
        """None for a tensor on one device."""
        return None if self.spec.mesh is ONE_DEVICE else self.spec.mesh

    @property
    def placements(self) -> list[Placement]:
        return list(self.spec.placements)

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype not in FLOATS:
            raise TypeError(f"requires_grad: got a tensor of dtype {self.dtype}, wanted a floating-point one")
        if self._node is not None and not wanted:
            raise ValueError("requires_grad: this tensor is an op's result; use detach() to cut it from the tape")
        self._requires_grad = bool(wanted)
        self._is_parameter |= self._requires_grad and self._node is None

    @property
    def _is_frozen(self) -> bool:
        return self._is_parameter and not self._requires_grad

    @property
    def grad(self) -> Any:
        """What `backward` has added up for this leaf, or for a result after `retain_grad`; else None."""
        held = self._held_grad()
        if type(held) is LocalSum:
            functions.settle([self])
            held = self._held_grad()
        return held.rounded if type(held) is RunningSum else held

    @grad.setter
    def grad(self, value: Any) -> None:
        if tracing := recorder.get():
            tracing.write_grad(self, value)
        else:
            self._grad = value

    def _held_grad(self) -> Any:
        tracing = recorder.get()
        return tracing.read_grad(self) if tracing else self._grad

    def _note_write(self) -> None:
        self._version.writes += 1
        self._reshards = None

    def numpy(self) -> np.ndarray:
        """A copy of the global value. On a mesh, this gathers it."""
        _check_readable()
        whole = functions.gather(self)
        return self._device.to_host(whole._pieces[0] if whole._pieces else None)

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"item: got a tensor of shape {self.shape}, wanted one element")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def local(self, rank: int) -> np.ndarray:
        """A copy of the piece that a rank holds."""
        _check_readable()
        self.spec.mesh.coordinates(rank)
        ranks = (rank,) if self.device == "meta" else self.spec.mesh.local_ranks
        if rank not in ranks:
            held = f"rank {ranks[0]}" if ranks else "nothing of that stage"
            raise ValueError(f"rank: got {rank}, whose piece is in another process; this one holds {held}")
        return self._device.to_host(self._pieces[ranks.index(rank)] if self._pieces else None)

    def reshard(self, placements: Sequence[Placement]) -> Tensor:
        """The same values under other placements."""
        return functions.reshard(self, placements)

    def detach(self) -> Tensor:
        """A tensor that shares this one's memory but not its history."""
        return Tensor(self.spec, self.dtype, self._device, self._pieces, self._version)

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add the gradient of this tensor to `.grad` of every leaf that it depends on."""
        functions.backward(self, grad, retain_graph)

    def to(self, device: Any = None, dtype: Any = None) -> Tensor:
        """The same values on another device, or in another dtype; a lone argument may be either."""
        if isinstance(device, np.dtype | type):
            device, dtype = None, device
        moved = self if device is None else functions.to(self, device)
        return moved if dtype is None else moved.astype(dtype)

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` of this op's result too, as it does for a leaf."""
        if not self._requires_grad:
            raise RuntimeError("retain_grad: this tensor depends on none that has requires_grad=True")
        if self._node is not None and not self.retains_grad:
            self._node.retained += ((self._output_index, weakref.ref(self)),)

    @property
    def retains_grad(self) -> bool:
        return self._node is not None and any(find() is self for _, find in self._node.retained)

    def requires_grad_(self, wanted: bool = True) -> Tensor:
        self.requires_grad = wanted
        return self

    def astype(self, dtype: Any) -> Tensor:
        return functions.cast(self, dtype)

    def clone(self) -> Tensor:
        return functions.clone(self)

    def copy_(self, values: Any) -> Tensor:
        """Overwrite this tensor, keeping its memory, dtype and placements."""
        functions.assign(self, values)
        return self

    def reshape(self, *shape: Any) -> Tensor:
        return functions.reshape(self, _unpacked(shape))

    def transpose(self, *axes: Any) -> Tensor:
        """Swap two axes that are given singly, or else permute them all; by default, reverse them."""
        if len(axes) == 2:
            return functions.swap_axes(self, *axes)
        return functions.transpose(self, _unpacked(axes) or None)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Tensor:
        return functions.squeeze(self, dim)

    def unsqueeze(self, dim: int) -> Tensor:
        return functions.unsqueeze(self, dim)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        return functions.flatten(self, start_dim, end_dim)

    def expand(self, *size: Any) -> Tensor:
        """A copy that is repeated along new leading axes, and along those of length 1; -1 keeps a length."""
        return functions.expand(self, _unpacked(size))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        return functions.split(self, split_size, dim)

    def roll(self, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
        return functions.roll(self, shifts, dims)

    def gather(self, dim: int, index: Any) -> Tensor:
        return functions.gather_along(self, dim, index)

    def scatter(self, dim: int, index: Any, src: Any = None, *, value: float | None = None) -> Tensor:
        return functions.scatter(self, dim, index, src, value=value)

    def scatter_add(self, dim: int, index: Any, src: Any) -> Tensor:
        return functions.scatter_add(self, dim, index, src)

    def index_select(self, dim: int, index: Any) -> Tensor:
        return functions.index_select(self, dim, index)

    def argmax(
        self, dim: int | None = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False
    ) -> Tensor:
        return functions.argmax(self, dim, keepdim, axis=axis, keepdims=keepdims)

    def argmin(
        self, dim: int | None = None, keepdim: bool = False, *, axis: Any = None, keepdims: bool = False
    ) -> Tensor:
        return functions.argmin(self, dim, keepdim, axis=axis, keepdims=keepdims)

    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
        return functions.argsort(self, dim, descending, stable=stable)

    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
        return functions.sort(self, dim, descending, stable=stable)

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        return functions.topk(self, k, dim, largest, sorted)

    def cumsum(self, dim: int | None = None, *, dtype: Any = None, axis: int | None = None) -> Tensor:
        return functions.cumsum(self, dim, dtype=dtype, axis=axis)

    def __add__(self, other: Any) -> Tensor:
        return NotImplemented if _defers(other) else functions.add(self, other)

    def __radd__(self, other: Any) -> Tensor:
        return functions.add(other, self)

    def __sub__(self, other: Any) -> Tensor:
        return NotImplemented if _defers(other) else functions.subtract(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return functions.subtract(other, self)

    def __mul__(self, other: Any) -> Tensor:
        return NotImplemented if _defers(other) else functions.multiply(self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return functions.multiply(other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return NotImplemented if _defers(other) else functions.divide(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return functions.divide(other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return NotImplemented if _defers(other) else functions.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return functions.matmul(other, self)

    def __getitem__(self, key: Any) -> Tensor:
        return functions.index(self, key)

    eq, ne = _comparison("equal"), _comparison("not_equal")
    lt = __lt__ = _comparison("less")
    le = __le__ = _comparison("less_equal")
    gt = __gt__ = _comparison("less", reflected=True)
    ge = __ge__ = _comparison("less_equal", reflected=True)
    __eq__, __ne__ = _equality("eq", "=="), _equality("ne", "!=")
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return self * -1

    def __iadd__(self, other: Any) -> Tensor:
        return functions.update(self, self + other)

    def __isub__(self, other: Any) -> Tensor:
        return functions.update(self, self - other)

    def __imul__(self, other: Any) -> Tensor:
        return functions.update(self, self * other)

    def __itruediv__(self, other: Any) -> Tensor:
        return functions.update(self, self / other)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: got a tensor with no axes")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling and `copy.deepcopy` keep the values and placements, and start a new history."""
        return functions.reduce_for_pickle(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("copy: got False, but a tensor can only be read as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return functions.dlpack_device(self)

    def __dlpack__(self, **options: Any) -> Any:
        return functions.dlpack(self, **options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return functions.cuda_array_interface(self)

    def __repr__(self) -> str:
        details = f"dtype={self.dtype}, device={self.device!r}" + ", requires_grad=True" * self._requires_grad
        is_traced = recorder.get() or not isinstance(self._pieces, Sequence)
        values = None if is_traced or not self._pieces else self._values_to_show()
        parts = [] if values is None else [np.array2string(values, separator=", ", prefix="Tensor(", threshold=200)]
        if self.mesh is not None or values is None:
            parts.append(f"{self.spec}{f' on {self.mesh}' if self.mesh else ''}")
        return f"Tensor({', '.join(parts)}, {details})"

    def _values_to_show(self) -> np.ndarray | None:
        """On a mesh, only a scalar's, and only if no other process has to take part. No ledger counts the reading."""
        if self.mesh is None:
            return self.numpy()
        if self.ndim or self.spec.varying or (self.spec.partial and self.mesh.comm != "local"):
            return None
        return contextvars.Context().run(self.numpy) if self.spec.partial else self._device.download(self._pieces[0])


def _check_readable() -> None:
    if tracing := recorder.get():
        tracing.refuse("reads a tensor's value", "Return the tensor, and read it or branch on it outside")


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments

"""Making tensors from the user's data."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.comm import communicator
from toolkit.core.interop import as_numpy, from_gpu, is_on_gpu
from toolkit.core.recording import note_step, recorder
from toolkit.core.reshard import gather, move
from toolkit.core.tape import record
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.dtypes import DTYPES, FLOATS, as_dtype, float32, int32, int64
from toolkit.sharding import Mesh, Partial, Shard, Spec
from toolkit.sharding.placements import Placement
from toolkit.sharding.spec import replicated

_NO_CONVERSION = frozenset([Tensor, type(None)])


def tensor(array: Any, dtype: Any = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of `array` on one device. Python floats become float32; arrays keep their dtype."""
    if is_on_gpu(array) and get_device(device).name == "cuda":
        copy = from_gpu(array)
        return _leaf(copy if dtype is None else copy.astype(dtype), requires_grad)
    if isinstance(array, Tensor) and recorder.get():
        whole = gather(array, "tensor", "asked for").astype(array.dtype if dtype is None else dtype)
        return _leaf(to(whole, device or array.device).clone(), requires_grad)
    values = host_values(array, dtype)
    return _leaf(_distribute(values, replicated(values.shape), _device_for(array, device)), requires_grad)


def shard(
    array: Any, mesh: Mesh, placements: Sequence[Placement], device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A copy of the global `array`, spread over a mesh. Like `tensor`, it starts a new history."""
    if isinstance(array, Tensor) and recorder.get():
        spec = Spec.from_placements(array.shape, mesh, placements)
        return _leaf(move(tensor(array, device=device), spec, "shard", "asked for"), requires_grad)
    if isinstance(array, Tensor) and array.device == "meta":
        spec = Spec.from_placements(array.shape, mesh, placements)
        return _leaf(from_pieces(spec, array.dtype, _device_for(array, device), array.local), requires_grad)
    values = host_values(array)
    spec = Spec.from_placements(values.shape, mesh, placements)
    return _leaf(_distribute(values, spec, _device_for(array, device)), requires_grad)


def from_local(
    pieces: Sequence[Any],
    mesh: Mesh,
    placements: Sequence[Placement],
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """The tensor of which rank i holds ``pieces[i]``. Under MPI, the pieces of other ranks may be None."""
    if not isinstance(mesh, Mesh) or not hasattr(pieces, "__len__") or len(pieces) != mesh.size:
        count = len(pieces) if hasattr(pieces, "__len__") else type(pieces).__name__
        raise ValueError(f"pieces: got {count}, wanted a list with one for each rank of {mesh!r}")
    values = {rank: host_values(pieces[rank], name="pieces") for rank in mesh.local_ranks}
    summaries = [(piece.dtype, piece.shape, zlib.crc32(piece.tobytes())) for piece in values.values()]
    dtypes, shapes, checksums = zip(*communicator(mesh).share("joins local pieces", summaries), strict=True)
    if len(set(dtypes)) > 1 or len(set(map(len, shapes))) > 1:
        kinds = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in zip(dtypes, shapes, strict=True))
        raise ValueError(f"pieces: got {kinds}, wanted one dtype and one number of axes")
    spec = _joined_spec(list(shapes), mesh, placements)
    for rank, checksum in enumerate(checksums):
        if checksum != checksums[spec.owner(rank)]:
            raise ValueError(
                f"pieces: ranks {spec.owner(rank)} and {rank} differ, but {placements} makes them replicas"
            )
    target = _device_for(next((pieces[rank] for rank in mesh.local_ranks), pieces[0]), device)
    return _leaf(from_pieces(spec, dtypes[0], target, lambda rank: target.from_host(values[rank])), requires_grad)


def _joined_spec(shapes: list[tuple[int, ...]], mesh: Mesh, placements: Sequence[Placement]) -> Spec:
    layout = Spec.from_placements(shapes[0], mesh, placements)
    shape = []
    for axis, dims in enumerate(layout.splits):
        along = [rank for rank in range(mesh.size) if not any(np.delete(mesh.coordinates(rank), list(dims)))]
        shape.append(sum(shapes[rank][axis] for rank in along))
    spec = Spec.from_placements(shape, mesh, placements)
    wanted = [spec.region(rank)[1] for rank in range(mesh.size)]
    if shapes != wanted:
        rule = " (a split gives ceil-sized pieces first)" if any(isinstance(p, Shard) for p in placements) else ""
        raise ValueError(f"pieces: got shapes {shapes}, wanted {wanted} for {spec}{rule}")
    return spec


def host_values(data: Any, dtype: Any = None, name: str = "array", python_floats: np.dtype = float32) -> np.ndarray:
    """`data` as a NumPy array of a supported dtype."""
    values = as_numpy(data, name)
    if values.dtype.kind not in "biuf" and values.dtype not in FLOATS:
        raise TypeError(f"{name}: got {type(data).__name__} of dtype {values.dtype}, wanted real numbers or booleans")
    if dtype is not None:
        return values.astype(as_dtype(dtype), copy=False)
    if values.dtype.kind == "f" and type(data) in (float, list, tuple):
        return values.astype(python_floats)
    native = values.dtype.newbyteorder("=")
    if native.kind in "iu" and native not in DTYPES:
        if values.size and values.max() > np.iinfo(np.int64).max:
            raise ValueError(f"{name}: got the value {values.max()}, wanted integers that fit int64")
        native = int32 if native.itemsize < 4 else int64
    return values.astype(as_dtype(native), copy=False)


def as_tensors(*values: Any) -> list[Any]:
    """Tensors and None as they are; anything else as a tensor on the device of the first."""
    if _NO_CONVERSION.issuperset(map(type, values)):
        return list(values)
    tensors = [value for value in values if isinstance(value, Tensor)]
    device = tensors[0]._device if tensors else get_device()
    dtypes = (getattr(value, "dtype", None) for value in values)
    floats = next((dtype for dtype in dtypes if isinstance(dtype, np.dtype) and dtype in FLOATS), float32)

    def convert(value: Any) -> Tensor:
        if is_on_gpu(value):
            return tensor(value, device=device.name)
        array = host_values(value, name="input", python_floats=floats)
        return _distribute(array, replicated(array.shape), device)

    return [value if value is None or isinstance(value, Tensor) else convert(value) for value in values]


def from_pieces(spec: Spec, dtype: np.dtype, device: Device, make: Callable[[int], Array]) -> Tensor:
    """A tensor whose piece for a rank is ``make(rank)``."""
    pieces = [] if device.family == "meta" else communicator(spec.mesh).each_distinct(spec, make)
    made, tracing = Tensor(spec, dtype, device, pieces), recorder.get()
    return tracing.constant(made) if tracing else made


def _distribute(values: np.ndarray, spec: Spec, device: Device) -> Tensor:
    summed = [dim for dim in spec.partial if spec.placements[dim] == Partial("sum")]

    def piece(rank: int) -> Array:
        block = np.asarray(values[spec.slices(rank)])
        counts = not any(spec.mesh.coordinates(rank)[dim] for dim in summed)
        return device.from_host(block if counts else np.zeros_like(block))

    return from_pieces(spec, values.dtype, device, piece)


def _device_for(data: Any, device: str | None) -> Device:
    return data._device if device is None and isinstance(data, Tensor) else get_device(device)


def _leaf(made: Tensor, requires_grad: bool) -> Tensor:
    made.requires_grad = requires_grad
    return made


def reduce_for_pickle(source: Tensor) -> tuple[Any, ...]:
    values = None if source.device == "meta" else source.numpy()
    state = source.requires_grad, source._is_frozen, source._sliced, source._layer
    return _rebuild, (values, source.spec, source.dtype, source.device, *state)


def _rebuild(
    values: Any,
    spec: Spec,
    dtype: np.dtype,
    device: str,
    trained: bool,
    frozen: bool = False,
    sliced: tuple[str, ...] = (),
    layer: str = "",
) -> Tensor:
    target = get_device(device)
    made = Tensor(spec, dtype, target, []) if values is None else _distribute(values, spec, target)
    made._is_parameter, made._sliced, made._layer = frozen, sliced, layer
    return _leaf(made, trained)


def to(source: Tensor, device: str) -> Tensor:
    target, home = get_device(device), source._device
    if target is home:
        return source
    moved = _copy_to(target, source)
    record("to", [source], [moved], lambda grad: [to(grad, home.name)])
    return moved


def _copy_to(target: Device, source: Tensor) -> Tensor:
    again = functools.partial(_copy_to, target)
    if tracing := recorder.get():
        moved = tracing.call("to", again, [source], Tensor(source.spec, source.dtype, target, []))
    else:
        moved = from_pieces(source.spec, source.dtype, target, lambda rank: target.from_host(source.local(rank)))
    return note_step(again, source, moved)

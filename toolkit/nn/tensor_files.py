"""`save` and `load`: safetensors files of global values, so that any device and any mesh can load them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from toolkit.comm import communicator
from toolkit.core.creation import host_values, tensor
from toolkit.core.recording import recorder
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.nn.drafts import replacing
from toolkit.nn.loading import some

FORMAT_KEY, FORMAT_VERSION = "toolkit_format_version", 2
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
"""A model's weights as Hugging Face stores them: whole, or in shards that an index lists."""
_READABLE_DTYPES = ("BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "BF16", "F32", "F64")


def save(tensors: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write tensors or arrays by name. The file is replaced in one step, so a failure leaves the old one whole.

    Under MPI every rank must call it, since sharded values are gathered; rank 0 writes.
    """
    write_file(tensors, path, {})


def write_file(tensors: Mapping[str, Any], path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError(f"tensors: got {type(tensors).__name__}, wanted a dict by name, such as model.state_dict()")
    if "__metadata__" in tensors:
        raise ValueError("tensors: got the name '__metadata__', which the file format keeps for itself")
    arrays = {name: np.asarray(host_values(value, name=name), order="C") for name, value in tensors.items()}
    meshes = [value.mesh for value in tensors.values() if isinstance(value, Tensor) and value.mesh is not None]
    group = next((communicator(mesh.root) for mesh in meshes if mesh.comm == "mpi"), None)
    if group is None or 0 in group.ranks:
        try:
            with replacing(Path(path).resolve()) as draft:
                safetensors.numpy.save_file(arrays, draft, metadata={FORMAT_KEY: str(FORMAT_VERSION), **metadata})
        except safetensors.SafetensorError as error:
            raise OSError(f"path: cannot write {path}: {error}") from error
    if group is not None:
        group.barrier()


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file, on one device. `load_state_dict` or `tk.shard` puts them on a mesh.

    `path` may also be the index of sharded files, `model.safetensors.index.json`, or a model's folder.
    """
    name = get_device(device).name
    return {key: tensor(host_values(array, name=key), device=name) for key, array in read_arrays(path).items()}


class Located(NamedTuple):
    """A stored tensor that has not been read."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        """The file is mapped for this one tensor, so the pages of earlier ones do not pile up."""
        with _opened(self.path) as file:
            return file.get_tensor(self.name)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    files = dict.fromkeys(each.path for each in locate_tensors(path).values())
    return {name: array for file in files for name, array in read_file(file)[0].items()}


def locate_tensors(path: str | os.PathLike[str]) -> dict[str, Located]:
    """Those of a file, an index of files, or a model's folder."""
    path = Path(path)
    if path.is_dir():
        path = next((path / name for name in WEIGHT_FILES if (path / name).is_file()), path)
    if path.suffix != ".json":
        return _read_header(path)
    located: dict[str, Located] = {}
    for file, names in read_index(path).items():
        if not (path.parent / file).is_file():
            raise FileNotFoundError(f"path: {path} lists {file}, which is not in its folder")
        found = _read_header(path.parent / file)
        if absent := sorted(names - found.keys()):
            raise ValueError(f"path: {path} puts {some(absent)} in {file}, which lacks them")
        if unlisted := sorted(found.keys() - names):
            raise ValueError(f"path: {file} has {some(unlisted)}, which {path} does not put there")
        located |= found
    return located


def read_index(path: Path) -> dict[str, set[str]]:
    """The names of the tensors in each shard."""
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(f"path: {path} has no weight_map, so it is not an index of safetensors files")
    shards: dict[str, set[str]] = {}
    for name, file in places.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"path: {path} puts {name} in {file!r}, wanted a file in its own folder")
        shards.setdefault(file, set()).add(name)
    return shards


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def read_file(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of one safetensors file."""
    names = _read_header(Path(path))
    with _opened(Path(path)) as file:
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def _read_header(path: Path) -> dict[str, Located]:
    with _opened(path) as file:
        version = (file.metadata() or {}).get(FORMAT_KEY, "1")
        if version not in map(str, range(1, FORMAT_VERSION + 1)):
            raise ValueError(
                f"path: {path} has format version {version}, wanted at most {FORMAT_VERSION}; upgrade the toolkit"
            )
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
        for name, each in slices.items():
            if (dtype := each.get_dtype()) not in _READABLE_DTYPES:
                raise TypeError(f"path: {name} in {path} is {dtype}, wanted one of {', '.join(_READABLE_DTYPES)}")
        return {name: Located(path, name, tuple(each.get_shape())) for name, each in slices.items()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if tracing := recorder.get():
        tracing.cannot_watch("a file")
    path.open("rb").close()  # for Python's own words on a missing file or a folder
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"path: {path} is truncated, damaged or not a safetensors file ({error})") from error

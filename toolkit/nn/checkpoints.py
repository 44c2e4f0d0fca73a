"""Checkpoints: safetensors files of global values, so that any device and any mesh can load them."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from toolkit.comm import communicator
from toolkit.core.creation import host_values, tensor
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device

FORMAT_KEY, FORMAT_VERSION = "toolkit_format_version", 1


def save(tensors: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write tensors or arrays by name. The file is replaced in one step, so a failure leaves the old one whole.

    Under MPI every rank must call it, since sharded values are gathered; rank 0 writes.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError(f"tensors: got {type(tensors).__name__}, wanted a dict by name, such as model.state_dict()")
    if "__metadata__" in tensors:
        raise ValueError("tensors: got the name '__metadata__', which the file format keeps for itself")
    arrays = {name: np.asarray(host_values(value, name=name), order="C") for name, value in tensors.items()}
    meshes = [value.mesh for value in tensors.values() if isinstance(value, Tensor) and value.mesh is not None]
    group = next((communicator(mesh) for mesh in meshes if mesh.comm == "mpi"), None)
    if group is None or 0 in group.ranks:
        _write(arrays, Path(path).resolve())
    if group is not None:
        group.barrier()


def _write(arrays: dict[str, np.ndarray], path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path: the folder {path.parent} does not exist")
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        safetensors.numpy.save_file(arrays, draft, metadata={FORMAT_KEY: str(FORMAT_VERSION)})
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # safetensors makes its files private
        draft.replace(path)
    except safetensors.SafetensorError as error:
        raise OSError(f"path: cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file, on one device. `load_state_dict` or `tk.shard` puts them on a mesh."""
    name = get_device(device).name
    return {key: tensor(array, device=name) for key, array in read_arrays(path).items()}


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    Path(path).open("rb").close()  # for Python's own words on a missing file or a folder
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get(FORMAT_KEY, str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise ValueError(
                    f"path: {path} has format version {version}, wanted {FORMAT_VERSION}; upgrade the toolkit"
                )
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"path: {path} is truncated, damaged or not a safetensors file ({error})") from error

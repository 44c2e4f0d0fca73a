"""Fills a model from safetensors files, one stored tensor at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.core.creation import from_pieces
from toolkit.core.tensor import Tensor
from toolkit.devices.arrays import window
from toolkit.devices.base import Device
from toolkit.dtypes import FLOATS
from toolkit.models.settings import matches
from toolkit.nn.loading import lossy_cast, some
from toolkit.nn.module import Module
from toolkit.nn.tensor_files import Located, locate_tensors

_BASE_PREFIXES = ("model.", "transformer.")  # a model that was saved without its head has none
_CONSTANTS = ("*.rotary_emb.inv_freq", "rotary_emb.inv_freq", "h.*.attn.bias", "h.*.attn.masked_bias")
HEAD = "lm_head.weight"


class Stored(NamedTuple):
    """Where a parameter's values lie: in the tensor `name` of `shape`, as `view` of it, in any shape."""

    name: str
    shape: tuple[int, ...]
    view: Callable[[np.ndarray], np.ndarray] = np.asarray


StoredAs = Callable[[str, tuple[int, ...]], Stored | list[Stored]]
"""From a parameter's name and shape. A list has one for each item of its first axis."""


class _Use(NamedTuple):
    target: Tensor
    item: int | None
    stored: Stored


def as_matrix(shape: tuple[int, ...], row_axes: int) -> tuple[int, int]:
    return math.prod(shape[:row_axes]), math.prod(shape[row_axes:])


def load_weights(model: Module, path: Path, stored_as: StoredAs, device: Device, ignore: Sequence[str]) -> None:
    """`model` is on `meta`, and placed. Nothing is allocated until every name and shape is known to fit."""
    uses: dict[str, list[_Use]] = defaultdict(list)
    for name, target in model.state_dict().items():
        found = stored_as(name, target.shape)
        for item, stored in [(None, found)] if isinstance(found, Stored) else enumerate(found):
            uses[stored.name].append(_Use(target, item, stored))
    table = stored_as("tokens.weight", model.state_dict()["tokens.weight"].shape)
    assert isinstance(table, Stored)
    files = _checked_files(path, uses, table.name, ignore)

    def allocated(target: Tensor) -> Tensor:
        spec, dtype = target.spec, target.dtype
        return from_pieces(spec, dtype, device, lambda rank: device.empty(spec.region(rank)[1], dtype))

    filled = {id(target): allocated(target) for target in model.state_dict().values()}
    for name, own_uses in uses.items() if device.family != "meta" else ():
        if parts := [(use, place) for use in own_uses for place in _places(filled[id(use.target)], use.item)]:
            _write(files[name], parts, device)
    model._replace_tensors(lambda target: filled[id(target)])


def _checked_files(path: Path, uses: Mapping[str, list[_Use]], table: str, ignore: Sequence[str]) -> dict[str, Located]:
    files: dict[str, Located] = {}
    for located in locate_tensors(path).values():
        name = next(
            (located.name.removeprefix(each) for each in _BASE_PREFIXES if located.name.startswith(each)), located.name
        )
        is_tied_head = name == HEAD and HEAD not in uses
        if name not in uses and (matches(located.name, ignore) or matches(name, _CONSTANTS) or 0 in located.shape):
            continue
        first = files.setdefault(table if is_tied_head else name, located)
        if first is not located and not np.array_equal(first.read(), located.read()):
            reason = " (config.json ties them)" * (HEAD in (name, first.name))
            raise ValueError(f"{path}: {first.name} and {located.name} differ, but are one tensor{reason}")
    if unused := sorted(files[name].name for name in files.keys() - uses.keys()):
        raise ValueError(
            f"{path}: it has {some(unused)}, for which the model has no place; "
            "if that is safe to leave out, pass ignore=[...] with names or patterns"
        )
    if missing := [name for name in uses if name not in files]:
        raise ValueError(f"{path}: it lacks {some(missing)}")
    for name, (use, *_) in uses.items():
        if files[name].shape != use.stored.shape:
            raise ValueError(
                f"{path}: {files[name].name} is {files[name].shape}, but config.json gives {use.stored.shape}"
            )
    return files


def _places(target: Tensor, item: int | None) -> list[tuple[object, tuple[slice, ...], int]]:
    """Each distinct local piece that holds some of the values, with its slices of them and its row for the item."""
    ranks, found = target.spec.mesh.local_ranks, {}
    for rank, piece in zip(ranks, target._pieces, strict=True):
        slices = target.spec.slices(rank)
        if piece.size and (item is None or slices[0].start <= item < slices[0].stop):
            found[id(piece)] = (piece, slices, 0) if item is None else (piece, slices[1:], item - slices[0].start)
    return list(found.values())


def _write(located: Located, parts: list[tuple[_Use, tuple[object, tuple[slice, ...], int]]], device: Device) -> None:
    whole = located.read()
    if whole.dtype not in FLOATS:
        raise TypeError(
            f"{located.path}: {located.name} is {whole.dtype}, wanted floats: quantised weights are not implemented"
        )
    for (target, item, stored), (piece, slices, row) in parts:
        values = stored.view(whole).reshape(target.shape if item is None else target.shape[1:])[slices]
        if target.dtype.itemsize <= values.dtype.itemsize and (fault := lossy_cast(values, target.dtype)):
            raise ValueError(f"{located.path}: {located.name} {fault}")
        values = np.ascontiguousarray(values, target.dtype)
        if item is None:
            device.upload(piece, values)
        else:
            device.copy(window(piece, (row, 0, 0), (1, *values.shape)), window(device.from_host(values[None])))

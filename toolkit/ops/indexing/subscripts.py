"""``x[key]``. As in PyTorch, integers and slices are applied first, and then the indices that are tensors."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES, boolean, int64, uint8
from toolkit.ops.indexing.op import take
from toolkit.ops.views import op as views

_ALL = slice(None)


def _is_basic(entry: Any) -> bool:
    return entry is None or entry is ... or (isinstance(entry, slice | numbers.Integral) and type(entry) is not bool)


def _as_index(entry: Any, x: Tensor) -> Tensor:
    if not isinstance(entry, list | tuple | range | bool | np.bool_) and not hasattr(entry, "__dlpack__"):
        raise TypeError(
            f"index: got {type(entry).__name__}, wanted integers, slices, None, ... or a tensor of integers"
        )
    if isinstance(entry, list | tuple | range) and not np.size(entry):
        entry = np.array(entry, int64)
    index = as_tensors(x, entry)[1]
    if index.dtype in (boolean, uint8):  # PyTorch takes both for a mask
        raise TypeError(
            f"index: got a mask of dtype {index.dtype}, which would make the shape depend on the data; "
            "use tk.where or masked_fill, or for positions, int32 or int64"
        )
    if index.dtype not in INDICES:
        raise TypeError(f"index: got dtype {index.dtype}, wanted int32 or int64")
    return index


def subscript(x: Tensor, key: Any) -> Tensor:
    """Index by integers, slices, None, ``...``, and tensors, arrays or lists of integers. The result is a copy."""
    entries = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, entries)):
        return views.index(x, key)
    indices = {at: _as_index(entry, x) for at, entry in enumerate(entries) if not _is_basic(entry)}
    basic = [_ALL if at in indices else entry for at, entry in enumerate(entries)]
    skipped = x.ndim - sum(entry is not None and entry is not ... for entry in basic)
    if skipped < 0 or basic.count(...) > 1 or any(entry not in (_ALL, ...) for entry in basic):
        x = views.index(x, tuple(basic))

    picks: list[tuple[Tensor, int, int]] = []  # an index, its axis now, and its axis as given
    axis = number = 0
    for at, entry in enumerate(basic):
        if at in indices and not indices[at].ndim:  # it counts as an integer
            x, number = take(x, [indices[at]], axis, [number]), number + 1
            continue
        if at in indices:
            picks.append((indices[at], axis, number))
        axis += skipped if entry is ... else not isinstance(entry, numbers.Integral)
        number += skipped if entry is ... else entry is not None
    if not picks:
        return x

    tensors, axes, given_axes = zip(*picks, strict=True)
    if axes[-1] - axes[0] == len(axes) - 1:
        return take(x, tensors, axes[0], given_axes)
    # Indices that stand apart put their shape first.
    x = views.transpose(x, [*axes, *(each for each in range(x.ndim) if each not in axes)])
    return take(x, tensors, 0, given_axes)

"""`SelectedRows`: a matrix in which only some rows are not zero, such as a lookup table's gradient."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.creation import as_tensors, tensor
from toolkit.core.reshard import place_gradient
from toolkit.core.seams import functions
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES, int64
from toolkit.sharding import Mesh, Replicate, Shard, Spec
from toolkit.sharding.placements import Placement
from toolkit.sharding.spec import replicated

EMPTY = -1
"""The row number of a slot that holds nothing."""
MAX_ROWS = 2**31 - 2
"""Row numbers are sorted as int32, with one more for the ids that are left out."""


def columns_only(spec: Spec, shape: tuple[int, ...]) -> Spec:
    """The Spec of a matrix of that shape that has the column splits of `spec`, and no others."""
    placements = [each if each == Shard(1) else Replicate() for each in spec.placements]
    return Spec.from_placements(shape, spec.mesh, placements)


class SelectedRows:
    """Stands for the [height, width] matrix that is zero but for ``value[i]`` added to row ``rows[i]``.

    It has a fixed number of slots, so no shape depends on the data; a slot whose row is -1 is empty. On a mesh every
    device holds all the slots, and the columns that it would hold of the matrix. It is never changed in place.
    """

    __array_ufunc__ = None  # so that `array + rows` and `tensor + rows` are ours to answer

    def __init__(self, rows: Any, value: Any, height: int) -> None:
        check_given(rows=rows, value=value)
        rows, value = as_tensors(rows, value)
        rows = rows if rows.size else rows.astype(int64)
        check_dtype("rows", rows, INDICES)
        check_shape("rows", rows, "slots")
        check_dtype("value", value)
        check_shape("value", value, rows.size, "width")
        self.height = check_integer("height", height, 0, MAX_ROWS)
        self.spec = columns_only(value.spec, (self.height, value.shape[1]))
        """How the dense matrix would be placed."""
        self._rows: Tensor = rows.astype(int64).detach()
        self._value: Tensor = value.detach()
        self._is_merged = False

    def _with(self, **changes: Any) -> SelectedRows:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def device(self) -> str:
        return self._value.device

    @property
    def mesh(self) -> Mesh | None:
        return self._value.mesh

    @property
    def placements(self) -> list[Placement]:
        return list(self.spec.placements)

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._rows.size

    @property
    def count(self) -> Tensor:
        """The number of slots in use, on the device."""
        return functions.count_rows(self._rows)

    @property
    def rows(self) -> Tensor:
        """The row of each slot in use. Like `value`, it waits for the device, since its length depends on the data."""
        rows = self._rows.numpy()
        return tensor(rows[rows != EMPTY], device=self.device)

    @property
    def value(self) -> Tensor:
        """[count, width]: the contents of each slot in use."""
        return functions.embedding(np.flatnonzero(self._rows.numpy() != EMPTY), self._value)

    def merge(self) -> SelectedRows:
        """The same matrix with each row once, in rising order. Repeats are added in a fixed order."""
        if self._is_merged:
            return self
        rows, value = functions.merge_rows(self._rows, self._value, height=self.height)
        return self._with(_rows=rows, _value=value, _is_merged=True)

    def to_dense(self) -> Tensor:
        """The matrix. Where its rows are split, each device builds only its own."""
        dense = functions.rows_to_dense(self._rows, self._value, height=self.height, row_axes=self.spec.splits[0])
        return dense.reshard(self.placements)

    def numpy(self) -> np.ndarray:
        return self.to_dense().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.to_dense().__array__(dtype, copy)

    def split(self, height_sections: Sequence[int]) -> list[SelectedRows]:
        """Cut the matrix into blocks of these heights. Each block numbers its rows from 0."""
        heights = [check_integer("height_sections", each, least=0) for each in height_sections]
        if sum(heights) != self.height:
            raise ValueError(f"height_sections: got {heights}, wanted heights that add up to {self.height}")
        select = functions.select_rows
        return [
            SelectedRows(select(self._rows, height=self.height, section=range(end - size, end)), self._value, size)
            for size, end in zip(heights, itertools.accumulate(heights), strict=True)
        ]

    def placed_like(self, table: Tensor) -> SelectedRows:
        """The same matrix, placed as `table` is. Only the slots move."""
        check_shape("table", table, *self.shape)
        if table.mesh is None and self._rows.mesh is None and self.mesh is None:
            return self
        mesh = table.spec.mesh

        def moved(source: Tensor, spec: Spec) -> Tensor:
            return place_gradient(source, Tensor(spec, source.dtype, source._device, []))

        rows = moved(self._rows, replicated(self._rows.shape, mesh))
        value = moved(self._value, columns_only(table.spec, self._value.shape))
        return self._with(_rows=rows, _value=value, spec=table.spec)

    def __add__(self, other: Any) -> Any:
        """Sparse with another `SelectedRows`, and dense with anything else."""
        if not isinstance(other, SelectedRows):
            return self.to_dense() + other
        check_shape("other", other, *self.shape)
        rows = functions.concatenate([self._rows, other._rows])
        value = functions.concatenate([self._value, other._value])
        spec = (self if self.mesh else other).spec
        return self._with(_rows=rows, _value=value, spec=spec, _is_merged=False).merge()

    def __mul__(self, factor: Any) -> SelectedRows:
        if not isinstance(factor, numbers.Real) and not (isinstance(factor, Tensor) and factor.ndim == 0):
            raise TypeError(f"factor: got {type(factor).__name__}, wanted a number or a tensor with no axes")
        return self._with(_value=(self._value * factor).astype(self.dtype).detach())

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"SelectedRows({self.spec}, capacity={self.capacity}, dtype={self.dtype}, device={self.device!r})"

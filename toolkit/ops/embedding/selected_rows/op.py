from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.selected_rows import EMPTY, MAX_ROWS
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES, int64
from toolkit.ops.embedding.selected_rows import rules

MAX_IDS = 2**31 - 1


def check_ids(ids: TensorType, height: int) -> None:
    check_given(ids=ids)
    check_dtype("ids", ids, INDICES)
    check_integer("height", height, 0, MAX_ROWS)
    if ids.size > MAX_IDS:
        raise ValueError(f"ids: got shape {ids.shape}, wanted at most {MAX_IDS:,} ids")


def _check_value(ids: TensorType, value: TensorType, height: int) -> None:
    check_ids(ids, height)
    check_given(value=value)
    check_dtype("value", value)
    check_shape("value", value, *ids.shape, "width")


def _infer_select(ids: TensorType, *, height: int, **attrs: Any) -> TensorType:
    check_ids(ids, height)
    return TensorType(ids.shape, int64)


def _infer_merge(ids: TensorType, value: TensorType, *, height: int, **attrs: Any) -> tuple[TensorType, TensorType]:
    _check_value(ids, value, height)
    capacity = min(ids.size, height)
    return TensorType((capacity,), int64), TensorType((capacity, value.shape[-1]), value.dtype)


def _infer_dense(rows: TensorType, value: TensorType, *, height: int, **attrs: Any) -> TensorType:
    _check_value(rows, value, height)
    return TensorType((height, value.shape[-1]), value.dtype)


select_rows_op = Op(
    "select_rows",
    inputs=("ids",),
    outputs=("rows",),
    infer=_infer_select,
    rule=rules.select,
    integer_inputs=("ids",),
    **launchers(__name__, "select"),
)
"""Each id's row in `section`, a range of the table's `height` rows; -1 for ids outside it and for `padding_idx`."""
merge_rows_op = Op(
    "merge_rows",
    inputs=("ids", "value"),
    outputs=("rows", "sums"),
    infer=_infer_merge,
    rule=rules.merge,
    flops=lambda ids, value, **attrs: value.size,
    integer_inputs=("ids",),
    **launchers(__name__, "merge"),
)
"""The distinct ids other than -1 and `padding_idx`, rising, with their sums. Spare slots hold -1 and zeros."""
rows_to_dense_op = Op(
    "rows_to_dense",
    inputs=("rows", "value"),
    outputs=("dense",),
    infer=_infer_dense,
    rule=rules.to_dense,
    flops=lambda rows, value, **attrs: value.size,
    integer_inputs=("rows",),
    **launchers(__name__, "to_dense"),
)
"""`row_axes` are the mesh axes that split the result's rows."""


def count_rows(rows: Tensor) -> Tensor:
    return rows.ne(EMPTY).sum()

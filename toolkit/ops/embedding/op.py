"""For the ops, as in Paddle's kernels, ``padding_idx=-1`` means none. Only `embedding` counts it from the end."""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.selected_rows import MAX_ROWS, SelectedRows
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.dtypes import int64
from toolkit.ops.embedding import rules
from toolkit.ops.embedding.selected_rows.op import check_ids, merge_rows_op, select_rows_op

NO_PADDING = -1
SERVER_ATTRIBUTES = (
    *("is_distributed", "remote_prefetch", "entry_config", "is_test", "entry", "table_class", "table_names"),
    *("trainer_id", "grad_inplace", "epmap", "height_sections"),
)


def _check_table(name: str, table: Any) -> None:
    check_given(**{name: table})
    check_dtype(name, table)
    check_shape(name, table, "rows", "width")
    if table.shape[0] > MAX_ROWS:
        raise ValueError(f"{name}: got shape {table.shape}, wanted at most {MAX_ROWS:,} rows")


def _infer(ids: Any, table: Any, *, padding_idx: int | None = NO_PADDING, sparse: bool = False) -> TensorType:
    _check_table("table", table)
    check_ids(ids, table.shape[0])
    if padding_idx is not None:
        check_integer("padding_idx", padding_idx, NO_PADDING, table.shape[0] - 1)
    return TensorType((*ids.shape, table.shape[1]), table.dtype)


def _infer_grad(ids: Any, table: Any, out_grad: Any, **attrs: Any) -> TensorType:
    out = _infer(ids, table, **attrs)
    check_given(out_grad=out_grad)
    check_shape("out_grad", out_grad, *out.shape)
    check_dtype("out_grad", out_grad, out.dtype)
    return table


def _backward(call: Call, grad: Tensor) -> tuple[None, Tensor | SelectedRows]:
    table, padding_idx = call._shaped_like("table"), call.attrs.get("padding_idx")
    if not call.attrs.get("sparse") or table.spec.varying:  # devices cannot add sparse gradients of their own
        return None, embedding_grad_op(call.ids, table, grad, padding_idx=padding_idx)
    rows, sums = merge_rows_op(call.ids, grad, height=table.shape[0], padding_idx=padding_idx)
    return None, SelectedRows(rows, sums, table.shape[0])._with(_is_merged=True).placed_like(table)


embedding_grad_op = Op(
    "embedding_grad",
    inputs=("ids", "table", "out_grad"),
    outputs=("table_grad",),
    infer=_infer_grad,
    rule=rules.embedding_grad,
    flops=lambda ids, table, out_grad, **attrs: out_grad.size,
    integer_inputs=("ids",),
    **launchers(__name__, "backward"),
)
embedding_op = Op(
    "embedding",
    inputs=("ids", "table"),
    infer=_infer,
    rule=rules.embedding,
    saves=("ids", "table"),
    backward=_backward,
    grad=embedding_grad_op,
    flops=lambda ids, table, **attrs: 0,
    integer_inputs=("ids",),
    **launchers(__name__, "forward"),
)


def _as_ids(ids: Tensor) -> Tensor:
    """An empty list has no integer dtype of its own."""
    return ids if ids.size else ids.astype(int64)


def embedding(ids: Any, table: Any, padding_idx: int | None = None, sparse: bool = False) -> Tensor:
    """``table[ids]``, for integer ids of any shape and a table [rows, width].

    The id `padding_idx` (if negative, counted from the end) gives zeros and gets no gradient. With `sparse`, the
    table's gradient is a merged `SelectedRows`, whose cost does not depend on the number of rows.
    """
    check_given(ids=ids, table=table)
    ids, table = as_tensors(ids, table)
    padding = NO_PADDING
    if padding_idx is not None:
        _check_table("table", table)
        padding = check_integer("padding_idx", padding_idx, -len(table), len(table) - 1) % len(table)
    return embedding_op(_as_ids(ids), table, padding_idx=padding, sparse=bool(sparse))


def _paddle_inputs(server_attributes: dict[str, Any], **inputs: Any) -> list[Tensor]:
    """The ids without their last axis, the table, and any other input."""
    for name in server_attributes:
        if name not in SERVER_ATTRIBUTES:
            raise TypeError(f"{name}: got an unknown attribute, wanted one of {', '.join(SERVER_ATTRIBUTES)}")
    check_given(**inputs)
    w, ids, *others = as_tensors(*inputs.values())
    _check_table("w", w)
    if ids.shape[-1:] != (1,):
        raise ValueError(f"ids: got shape {ids.shape}, wanted a last axis of length 1; `embedding` takes any shape")
    return [_as_ids(ids).reshape(ids.shape[:-1]), w, *others]


def lookup_table(
    w: Any, ids: Any, *, is_sparse: bool = False, padding_idx: int = NO_PADDING, **server_attributes: Any
) -> Tensor:
    """Paddle's form of `embedding`: ids [..., 1] give [..., width], and ``padding_idx=-1`` means none.

    The attributes of parameter-server training are accepted, and change nothing.
    """
    inputs = _paddle_inputs(server_attributes, w=w, ids=ids)
    return embedding_op(*inputs, padding_idx=padding_idx, sparse=bool(is_sparse))


def lookup_table_grad(
    w: Any, ids: Any, out_grad: Any, *, is_sparse: bool = False, padding_idx: int = NO_PADDING, **server_attributes: Any
) -> Tensor:
    """The dense gradient of `lookup_table`, whatever `is_sparse` says."""
    with no_grad():
        inputs = _paddle_inputs(server_attributes, w=w, ids=ids, out_grad=out_grad)
        return embedding_grad_op(*inputs, padding_idx=padding_idx)


def lookup_table_sparse_grad(
    w: Any, ids: Any, out_grad: Any, *, is_sparse: bool = True, padding_idx: int = NO_PADDING, **server_attributes: Any
) -> SelectedRows:
    """The gradient of `lookup_table` with a slot for each id, in order and unmerged. A padding id's slot is empty."""
    with no_grad():
        ids, w, out_grad = _paddle_inputs(server_attributes, w=w, ids=ids, out_grad=out_grad)
        height, width = _infer_grad(ids, w, out_grad, padding_idx=padding_idx).shape
        rows = select_rows_op(ids.reshape(ids.size), height=height, padding_idx=padding_idx, allows_empty=False)
        grad = SelectedRows(rows, out_grad.reshape(ids.size, width).clone(), height)
        return grad.placed_like(w)

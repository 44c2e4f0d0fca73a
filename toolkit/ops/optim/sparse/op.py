"""The inputs and attributes are those of the dense ops, then `rows`: the row, or -1, for each row of `grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.op import Op, launchers
from toolkit.core.selected_rows import SelectedRows
from toolkit.ops.embedding.selected_rows.op import check_ids
from toolkit.ops.optim.dense.op import adamw_op, check_state, sgd_op
from toolkit.ops.optim.foreach import foreach
from toolkit.ops.optim.sparse import rules


def _infer(learning_rate: Any, step: Any, parameter: Any, grad: Any, *others: Any, **attrs: Any) -> tuple[()]:
    *state, rows = others
    check_state(learning_rate, step, parameter, **{f"state {index}": each for index, each in enumerate(state)})
    check_given(grad=grad, rows=rows)
    check_shape("parameter", parameter, "rows", "width")
    check_shape("rows", rows, "slots")
    check_ids(rows, parameter.shape[0])
    check_shape("grad", grad, rows.size, parameter.shape[1])
    check_dtype("grad", grad, parameter.dtype)
    return ()


def _sparse_form(dense: Op) -> Op:
    dense_flops: Any = dense.flops
    return Op(
        f"sparse_{dense.name}",
        inputs=(*dense.inputs, "rows"),
        outputs=(),
        infer=_infer,
        rule=rules.update,
        mutates=dense.mutates,
        flops=lambda learning_rate, step, parameter, grad, *others, **attrs: dense_flops(learning_rate, step, grad),
        integer_inputs=("step", "rows"),
        **launchers(__name__, dense.name),
    )


_SPARSE_FORMS = {dense: _sparse_form(dense) for dense in (sgd_op, adamw_op)}
"""Their `rows` must be distinct."""


def update(op: Op, calls: Sequence[Sequence[Any]], **attrs: Any) -> None:
    """Call a dense optimizer op on each set of inputs. A `SelectedRows` comes alone, and gets the op's sparse form."""
    rate, step, parameter, grad, *state = calls[0]
    if isinstance(grad, SelectedRows):
        merged = grad.placed_like(parameter).merge()
        _SPARSE_FORMS[op](rate, step, parameter, merged._value, *state, merged._rows, **attrs)
    else:
        foreach(op, calls, **attrs)

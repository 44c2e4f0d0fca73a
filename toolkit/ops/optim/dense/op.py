"""The learning rate and the step count are tensors, so that a replayed graph sees them change.

None of these ops writes while the error record is set: a step on a bad gradient would lose the model.

`master` is None, or the float32 copy of a 16-bit parameter, which gets the update and is then rounded. Where it no
longer rounds to the parameter, the user has written to that, and the parameter's value counts.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.op import Op, TensorType, launchers
from toolkit.dtypes import compute_dtype, int64
from toolkit.ops.optim.dense import rules


def check_state(learning_rate: Any, step: Any, parameter: TensorType, **state: TensorType | None) -> None:
    """The learning rate and the state are in the parameter's compute type."""
    check_given(learning_rate=learning_rate, parameter=parameter)
    check_dtype("parameter", parameter)
    check_shape("learning_rate", learning_rate, 1)
    check_shape("step", step, 1)
    check_dtype("step", step, int64)
    for name, value in {"learning_rate": learning_rate, **state}.items():
        check_dtype(name, value, compute_dtype(parameter.dtype))
    for name, value in state.items():
        check_shape(name, value, *parameter.shape)


def _infer(learning_rate: Any, step: Any, parameter: Any, grad: Any, *state: Any, **attrs: Any) -> tuple[()]:
    check_state(learning_rate, step, parameter, **{f"state {index}": each for index, each in enumerate(state)})
    check_shape("grad", grad, *parameter.shape)
    check_dtype("grad", grad, parameter.dtype)
    return ()


def _update_op(name: str, state: tuple[str, ...], operations: int) -> Op:
    state += ("master",)
    return Op(
        name,
        inputs=("learning_rate", "step", "parameter", "grad", *state),
        outputs=(),
        infer=_infer,
        rule=rules.update,
        mutates=("parameter", *state),
        flops=lambda learning_rate, step, parameter, *others, **attrs: operations * parameter.size,
        integer_inputs=("step",),
        **launchers(__name__, name),
    )


adamw_op = _update_op("adamw", ("mean", "square_mean"), operations=14)
"""Attributes: beta1, beta2, epsilon, weight_decay. `step` counts this update too."""
sgd_op = _update_op("sgd", ("velocity",), operations=6)
"""Attributes: momentum, weight_decay. `step` is None, and so is `velocity` when there is no momentum."""
count_step_op = Op(
    "count_step",
    inputs=("step",),
    outputs=(),
    mutates=("step",),
    integer_inputs=("step",),
    **launchers(__name__, "count_step"),
)

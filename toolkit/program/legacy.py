"""The older calling convention, in which the caller supplies the tensors to fill."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.program.program import Value, check_tensors
from toolkit.program.run import StepScope, run_program, run_program_grad
from toolkit.program.trace import Trace


def legacy_run_program(
    x: Sequence[Tensor],
    params: Sequence[Tensor],
    out: Sequence[Tensor | None],
    step_scope: StepScope,
    require_any_grad: bool,
    attrs: Trace,
    place_hash_key: Hashable = None,
) -> None:
    """`run_program`, with the outputs written into `out`. A None there skips one."""
    _check_targets("out", out, _forward(attrs).outputs)
    _fill(out, run_program(x, params, step_scope, require_any_grad, attrs, place_hash_key=place_hash_key))


def legacy_run_program_grad(
    out_grad: Sequence[Tensor | None],
    step_scope: StepScope,
    attrs: Trace,
    x_grad: Sequence[Tensor | None],
    params_grad: Sequence[Tensor | None],
    place_hash_key: Hashable = None,
) -> None:
    """`run_program_grad`, with the gradients written, dense, into the tensors given. An absent gradient is zero."""
    _check_targets("x_grad", x_grad, _forward(attrs).inputs)
    _check_targets("params_grad", params_grad, _forward(attrs).parameters)
    found = run_program_grad(out_grad, step_scope, attrs, place_hash_key=place_hash_key)
    _fill([*x_grad, *params_grad], [*found[0], *found[1]])


def _forward(attrs: Any) -> Any:
    if not isinstance(attrs, Trace):
        raise TypeError(f"attrs: got {type(attrs).__name__}, wanted what to_static(function).trace(...) returns")
    return attrs.forward


def _check_targets(argument: str, targets: Sequence[Tensor | None], values: Sequence[Value]) -> None:
    if not isinstance(targets, list | tuple) or len(targets) != len(values):
        raise ValueError(f"{argument}: wanted a list of {len(values)}, each a tensor to fill or None")
    for target, value in zip(targets, values, strict=True):
        if target is not None:
            check_tensors(argument, [target], [value])


def _fill(targets: Sequence[Tensor | None], results: Sequence[Any]) -> None:
    with no_grad():
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(0 if result is None else result if isinstance(result, Tensor) else result.to_dense())

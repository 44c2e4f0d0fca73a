"""The one way through: check and place (`plan_call`), reshard, run the kernel on each shard, and record.

This runs for every op, so it uses plain loops and leaves what it can to the cached `Plan`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from toolkit.core.call import Backward
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op
from toolkit.core.planning import Plan, make_plan
from toolkit.core.precision import get_float32_matmul_precision
from toolkit.core.recording import recorder, replay_log
from toolkit.core.reshard import move_once, onto
from toolkit.core.sliced import gathered
from toolkit.core.tape import grad_enabled, is_recorded, record
from toolkit.core.tensor import Tensor
from toolkit.devices.arrays import Array
from toolkit.devices.graph import capturing

_MAX_PLANS_PER_OP = 512
watcher: ContextVar[Callable[..., None] | None] = ContextVar("watcher", default=None)
"""Called with the plan, inputs, attributes and local outputs of each op that runs. `check_rule` compares replicas."""
on_vary: ContextVar[Callable[[Tensor, Any], Tensor] | None] = ContextVar("on_vary", default=None)
"""Inside `shard_map`: sees each input, with its wanted Spec, of an op that runs on each device by itself."""


def apply(op: Op, values: Sequence[Any], attrs: dict[str, Any]) -> tuple[Any, ...]:
    inputs = values
    for value in values:
        if value is not None and (type(value) is not Tensor or value._sliced):
            inputs = _usable(op, values)
            break
    plan = plan_call(op, inputs, attrs)
    if plan.moves_inputs:
        inputs = _place_inputs(plan, inputs)
    wants_grad = is_recorded(inputs)
    if wants_grad and op.mutates:
        raise RuntimeError(f"{op.name}: it writes in place, which has no gradient; call it under tk.no_grad()")
    outputs = execute(plan, inputs, attrs)
    if wants_grad:
        tracked = []
        for index in plan.tracked:
            tracked.append(None if index is None else outputs[index])
        backward, log = Backward(plan, inputs, outputs, attrs), replay_log.get()
        record(op.name, inputs, tracked, backward.run, log)
        if log:
            log.adopt(backward.saved.values())
    return outputs


def _usable(op: Op, values: Sequence[Any]) -> list[Any]:
    """Tensors, with sharded parameters gathered. Under `no_grad` the rule decides, since updates work on slices."""
    inputs = as_tensors(*values)
    if op.mutates or not grad_enabled.get():
        return inputs
    return [gathered(value, op.name) if value is not None and value._sliced else value for value in inputs]


def plan_call(op: Op, inputs: Sequence[Tensor | None], attrs: dict[str, Any]) -> Plan:
    precision = get_float32_matmul_precision()
    parts = [op.rule, precision, len(inputs)]
    for value in inputs:
        parts += (None,) if value is None else (value.spec.key, value.dtype, value._device)
    for name, value in attrs.items():
        parts += (name, value, type(value))  # 1, 1.0 and True are equal, but `infer` may accept only one of them
    key: Any = tuple(parts)
    try:
        return op.plans[key]
    except KeyError:
        pass
    except TypeError:  # an attribute that cannot be hashed
        key = None
    kinds = [None if value is None else (value.spec, value.dtype, value._device) for value in inputs]
    plan = make_plan(op, kinds, attrs, op.rule, precision)
    if key is not None:
        if len(op.plans) >= _MAX_PLANS_PER_OP:
            op.plans.clear()
        op.plans[key] = plan
    return plan


def _place_inputs(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    placed = []
    for name, value, spec, reason in zip(plan.op.inputs, inputs, plan.placed.inputs, plan.placed.reasons, strict=True):
        if spec is not None and spec.varying and (hook := on_vary.get()):
            value = hook(value, spec)
        if spec is not None and value.spec.mesh is not spec.mesh:
            value = onto(value, spec.mesh, plan.op.name, f"{name}: the other inputs lie there")
        if spec is not None and value.spec != spec:
            value = move_once(value, spec, plan.op.name, f"{name}: {reason}")
        placed.append(value)
    return placed


def execute(plan: Plan, inputs: Sequence[Any], attrs: dict[str, Any]) -> tuple[Any, ...]:
    """Run an op on inputs that are placed as its plan wants."""
    op, tracing, log = plan.op, recorder.get(), replay_log.get()
    written = _written(op, inputs) if op.mutates else ()
    if log and written:
        log.before_write(written, is_repeated=op.is_pure)
    made = [] if tracing else run_launchers(plan, inputs, attrs)
    version = inputs[0]._version if op.view else None
    outputs: list[Tensor | None] = []
    for index, spec, dtype, runs in plan.results:
        pieces = []
        for run in runs if made else ():
            pieces.append(made[run][index])
        outputs.append(None if spec is None else Tensor(spec, dtype, plan.device, pieces, version))
    if tracing:
        tracing.op(plan, inputs, attrs, outputs)
    if log and op.is_pure:  # a second run of another might differ, so its results are kept
        log.add(functools.partial(_execute_again, plan, attrs), inputs, outputs, written)
    for each in written:
        each._note_write()
    return tuple(outputs)


def _written(op: Op, inputs: Sequence[Any]) -> list[Tensor]:
    return [inputs[index] for index in op.written_positions if inputs[index] is not None]


def _execute_again(plan: Plan, attrs: dict[str, Any], *inputs: Any) -> tuple[Any, ...]:
    return execute(plan, inputs, attrs)


def run_launchers(plan: Plan, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[Sequence[Array]]:
    """The local outputs of each of the plan's runs."""
    made = []
    may_have_failed, is_captured = plan.has_idle_ranks, capturing.get()
    for run in plan.runs:
        arrays: list[Array] = []
        for value in inputs:
            arrays.append(None if value is None else value._pieces[run.piece_index])
        outputs = None if run.bound is None or is_captured else run.bound.run(arrays, attrs)
        made.append(run.launch(arrays, attrs) if outputs is None else outputs)
        may_have_failed |= run.context.reports_errors
    if may_have_failed and not is_captured:
        plan.communicator.check_now(plan.device)
    if watch := watcher.get():
        watch(plan, inputs, attrs, made)
    return made

"""`run_program` and `run_program_grad`: one pass of a trace in a scope, off the tape."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from toolkit.core.recording import recorder, replay_log
from toolkit.core.tape import is_recorded
from toolkit.core.tensor import Tensor
from toolkit.dtypes import HALVES, float32
from toolkit.program.executor import executor_cache
from toolkit.program.graphs import GraphAttrs, run_as_graph
from toolkit.program.program import Program, check_tensors
from toolkit.program.scope import Scope, gc_scope
from toolkit.program.trace import Trace
from toolkit.program.trees import unflatten

StepScope = Scope | Sequence[Scope]
NO_GRAPH = GraphAttrs()


def require_any_grad(x: Sequence[Tensor], params: Sequence[Tensor] = ()) -> bool:
    """Whether gradients are being recorded and some input or parameter wants one."""
    return is_recorded([*x, *params])


def run_program(
    x: Sequence[Tensor],
    params: Sequence[Tensor],
    step_scope: StepScope,
    require_any_grad: bool,
    prog_attrs: Trace,
    cuda_graph_attrs: GraphAttrs = NO_GRAPH,
    place_hash_key: Hashable = None,
) -> list[Tensor]:
    """Run the forward program of a trace, and return its outputs.

    With `require_any_grad` the scope stays reserved, and holds what backward reads; otherwise it is emptied.
    """
    scope = _checked_scope(step_scope, prog_attrs, cuda_graph_attrs)
    check_tensors("x", x, prog_attrs.forward.inputs)
    check_tensors("params", params, prog_attrs.forward.parameters)
    for position, alias in enumerate(prog_attrs.aliases):
        if alias not in (position, id(x[position])) and (alias > position or x[alias] is not x[position]):
            name = prog_attrs.forward.inputs[position].name
            raise ValueError(f"x: the trace was made for a {name} that it also had under another name; trace it again")
    if scope._awaits is not None:
        raise RuntimeError("step_scope: it holds the values of a forward that awaits its backward; use another Scope")
    return run_forward(x, params, scope, require_any_grad, prog_attrs, cuda_graph_attrs, place_hash_key)


def run_forward(
    x: Sequence[Tensor],
    params: Sequence[Tensor],
    scope: Scope,
    wants_grad: bool,
    trace: Trace,
    graph: GraphAttrs,
    place: Hashable = None,
) -> list[Tensor]:
    """`run_program` for arguments that are known to fit."""
    program, saves = trace.forward, wants_grad and any(trace.differentiable)
    scope.reusable = False
    try:
        scope._values.update(zip(program.fed_names, (*x, *params), strict=True))
        outputs = _run(program, scope, saves, graph, place)
        if saves:
            gc_scope(scope, [value.name for value in program.saved])
            scope._write_counts = [(value.name, scope._values[value.name]._version.writes) for value in program.saved]
            scope._awaits = trace.program_id
    finally:
        if scope._awaits is None:
            scope._release()
    return outputs


def run_program_grad(
    out_grad: Sequence[Tensor | None],
    step_scope: StepScope,
    prog_attrs: Trace,
    cuda_graph_attrs: GraphAttrs = NO_GRAPH,
    place_hash_key: Hashable = None,
    retain_graph: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Run backward in the scope of its forward, and return the gradients of `x` and of `params`.

    None stands for a gradient that is absent or not wanted. The scope is emptied, unless `retain_graph` is set.
    """
    trace, scope = prog_attrs, _checked_scope(step_scope, prog_attrs, cuda_graph_attrs)
    if scope._awaits != trace.program_id:
        raise RuntimeError(
            "step_scope: it holds no forward run of this program; call run_program with require_any_grad=True, "
            "and pass retain_graph=True to every backward but the last"
        )
    outputs = trace.forward.outputs
    if not isinstance(out_grad, list | tuple) or len(out_grad) != len(outputs):
        raise ValueError(f"out_grad: wanted a list with a tensor or None for each of the {len(outputs)} outputs")
    unrounded: tuple[int, ...] = ()
    for index, (grad, value) in enumerate(zip(out_grad, outputs, strict=True)):
        kind = (grad.shape, grad.dtype, grad.device) if isinstance(grad, Tensor) else type(grad).__name__
        if grad is None or kind == (value.shape, value.dtype, value.device):
            continue
        if kind != (value.shape, float32, value.device) or value.dtype not in HALVES or grad.mesh is None:
            raise ValueError(f"out_grad: got {kind}, wanted a tensor like {value} on {value.device}")
        unrounded += (index,)
    grads = [grad if wanted else None for grad, wanted in zip(out_grad, trace.differentiable, strict=True)]
    try:
        specs = tuple([None if grad is None else grad.spec for grad in grads])
        program, layout, constants = trace.backward_for(specs, unrounded)
        _check_saved(trace, program, scope)
        scope._values.update(zip(program.fed_names, [grad for grad in grads if grad is not None], strict=False))
        scope._values.update(constants)
        found = unflatten(layout, iter(_run(program, scope, retain_graph, cuda_graph_attrs, place_hash_key)))
    finally:
        if retain_graph:
            gc_scope(scope, [value.name for value in trace.forward.saved])
        else:
            scope._release()
    return found[: len(trace.forward.inputs)], found[len(trace.forward.inputs) :]


def _run(program: Program, scope: Scope, saves: bool, graph: GraphAttrs, place: Hashable) -> list[Tensor]:
    executor = executor_cache.get(program, program.devices if place is None else place, saves)
    outputs = run_as_graph(program, executor, scope, graph) if graph.state != 0 else None
    if outputs is None:
        executor.run(scope._values)
        # Detached, or the scope would hold the tape node that holds the scope.
        outputs = [scope._values[value.name].detach() for value in program.outputs]
    return outputs


def _check_saved(trace: Trace, program: Program, scope: Scope) -> None:
    values = scope._values
    for name, writes in scope._write_counts:
        if values[name] is not None and values[name]._version.writes != writes:
            raise RuntimeError(f"{trace.name}: its backward needs {name}, which was changed in place after the forward")
    missing = [name for name, _ in scope._write_counts if values[name] is None]
    missing += [value.name for value in program.restored if values.get(value.name) is None]
    if missing:
        raise RuntimeError(f"{trace.name}: its backward needs {missing[0]}, which is no longer in the scope")


def _checked_scope(step_scope: StepScope, trace: Any, graph: Any) -> Scope:
    if tracing := recorder.get():
        tracing.refuse("runs a program by hand", "Call the function that to_static returned")
    if replay_log.get():
        raise RuntimeError("recompute: it cannot repeat a program that is run by hand; call what to_static returned")
    if not isinstance(trace, Trace):
        raise TypeError(f"prog_attrs: got {type(trace).__name__}, wanted what to_static(function).trace(...) returns")
    if not isinstance(graph, GraphAttrs):
        raise TypeError(f"cuda_graph_attrs: got {type(graph).__name__}, wanted a GraphAttrs")
    scopes = step_scope if isinstance(step_scope, list | tuple) else [step_scope]
    if len(scopes) != 1 or not isinstance(scopes[0], Scope):
        raise ValueError(f"step_scope: got {step_scope!r}, wanted a Scope, or a list of exactly one")
    return scopes[0]

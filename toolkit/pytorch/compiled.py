"""The route under `torch.compile`: the custom ops `toolkit::forward` and `toolkit::backward`, which run a trace.

Both are pure. Random keys are inputs and saved values are outputs, so the compiler may move, merge or repeat them.
Both are told the types of their results, so their fake implementations need nothing else.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.devices import dlpack, get_device
from toolkit.dtypes import int64
from toolkit.program.trace import Trace
from toolkit.program.trees import AnyArray, flatten, unflatten
from toolkit.pytorch import results, shapes, traced
from toolkit.pytorch.exchange import TOOLKIT_DTYPES, Exchange
from toolkit.pytorch.function import Function, draw_torch_key, functions, refuse_second_derivative
from toolkit.pytorch.traced import Arguments, Leaf, Signature
from toolkit.sharding.spec import replicated

_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would use blocks that our pool has lent again


@dataclass
class _Plan:
    """One kind of call in a graph, for any sizes."""

    name: str
    function: Function
    arguments: Arguments
    signature: Signature


_plans: weakref.WeakValueDictionary[str, _Plan] = weakref.WeakValueDictionary()


def call(key: str, args: Any, kwargs: Any) -> Any:
    outputs = _call_op(key, args, kwargs)
    return results.rebuild(list(outputs))


@torch.compiler.allow_in_graph
def _call_op(key: str, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Dynamo does not look inside. It and AOTAutograd run this on fake tensors, and record the custom op."""
    function = functions[key]
    leaves: list[Any] = []
    layout = flatten(_plain((args, kwargs)), leaves, (AnyArray, torch.SymInt))
    for each in leaves:
        if not isinstance(each, torch.Tensor | torch.SymInt):
            raise TypeError(f"{function.name}: got a {type(each)} in a traced call, wanted only torch tensors")
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    device = function.device_for(tensors)
    arguments = Arguments(layout, tuple(map(_leaf, leaves)), device, torch.is_grad_enabled())
    sizes = [size for each in leaves for size in (each.shape if isinstance(each, torch.Tensor) else [each])]
    plan, result_sizes = _plan_call(function, arguments, sizes)
    keys = [draw_torch_key(tensors[0].device) for _ in range(plan.arguments.key_count)]
    types = _describe(plan.signature.types)
    made = forward([*tensors, *keys], plan.name, sizes, types, result_sizes)
    results.announce(traced.split_layout(plan.signature.result_layout)[0])
    return made[: len(plan.signature.differentiable)]


def _plain(value: Any) -> Any:
    """Without the containers of `torch.fx`, and specialized on any symbolic float or flag."""
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return float(value) if isinstance(value, torch.SymFloat) else bool(value)
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _leaf(value: Any) -> Leaf:
    if isinstance(value, torch.SymInt):
        return Leaf(None)
    return Leaf(TOOLKIT_DTYPES[value.dtype], value.ndim, value.requires_grad and torch.is_grad_enabled())


def _plan_call(function: Function, arguments: Arguments, sizes: Sequence[Any]) -> tuple[_Plan, list[Any]]:
    """The plan, and the sizes of the results."""
    examples = list(map(shapes.example, sizes))
    with _disable_current_modes():  # the function may read a real torch tensor that it closes over
        trace = arguments.trace(function, examples)
        if key_count := traced.split_layout(trace.layout)[1]:
            arguments = arguments._replace(key_count=key_count)
            trace = arguments.trace(function, examples)
        programs = traced.programs_of(function, trace)

        def probe(other_sizes: Sequence[int]) -> tuple[int, ...] | None:
            try:
                other = traced.Programs(function, arguments.trace(function, other_sizes, is_reused=False))
            except Exception:  # the sizes are made up, and a user's function may refuse them in any way
                return None
            return other.sizes if other.signature == programs.signature else None

        result_sizes = shapes.output_sizes(sizes, programs.sizes, probe)
    kind = (arguments, programs.signature)
    if kind not in function.plans:
        name = f"{function.key}.{len(function.plans)}"
        function.plans[kind] = _plans[name] = _Plan(name, function, *kind)
    return function.plans[kind], result_sizes


def _find_plan(name: str) -> _Plan:
    if (plan := _plans.get(name)) is None:
        raise RuntimeError(f"to_torch: a graph calls {name}, but that function was dropped, or is another process's")
    return plan


def _describe(types: Iterable[tuple[np.dtype, int]]) -> str:
    """Dtypes and numbers of axes, such as "float32:2 int64:1"."""
    return " ".join(f"{dtype.name}:{ndim}" for dtype, ndim in types)


def _empty(types: str, sizes: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    remaining = iter(sizes)
    return [
        torch.empty(list(itertools.islice(remaining, int(ndim))), dtype=getattr(torch, dtype), device=device)
        for dtype, ndim in (each.split(":") for each in types.split())
    ]


def _refuse_other_results(name: str) -> None:
    raise RuntimeError(
        f"{name}: its results, or the values that it saves, are not of the kind or shape that the graph was compiled "
        "for; if they depend on an input's size, compile with dynamic=False; if on Python state, pass it as an argument"
    )


@torch.library.custom_op("toolkit::forward", mutates_args=(), tags=_TAGS)
def forward(
    inputs: Sequence[torch.Tensor], plan_name: str, sizes: Sequence[int], types: str, result_sizes: Sequence[int]
) -> list[torch.Tensor]:
    """The function's outputs, the other values that backward needs, and last a receipt that names the trace."""
    plan = _find_plan(plan_name)
    trace = plan.arguments.trace(plan.function, sizes)
    programs = traced.programs_of(plan.function, trace)
    if programs.signature != plan.signature or programs.sizes != tuple(result_sizes):
        _refuse_other_results(plan.function.name)
    with Exchange(plan.arguments.device) as exchange:
        made = list(map(exchange.give_unaliased, programs.forward(trace, exchange.take(inputs))))
    receipt = get_device("cpu").from_host(np.array([trace.program_id, _writes_to_constants(trace)], int64))
    weakref.finalize(receipt, id, trace)  # keeps the trace alive until backward, whatever the cache evicts
    return [*made, torch.from_dlpack(dlpack.make_capsule(receipt))]


def _writes_to_constants(trace: Trace) -> int:
    """A count of the writes to the toolkit tensors that the function closes over and that backward reads."""
    pairs = zip(trace.forward.parameters, trace.parameters, strict=True)
    return sum(tensor._version.writes for value, tensor in pairs if value in trace.forward.saved)


@forward.register_fake
def _fake_forward(inputs: Any, plan_name: str, sizes: Any, types: str, result_sizes: Any) -> list[torch.Tensor]:
    return [*_empty(types, result_sizes, inputs[0].device), torch.empty(2, dtype=torch.int64, device="cpu")]


@torch.library.custom_op("toolkit::backward", mutates_args=(), tags=_TAGS)
def backward(
    receipt: torch.Tensor,
    saved: Sequence[torch.Tensor],
    grads: Sequence[torch.Tensor],
    outputs: Sequence[int],
    inputs: Sequence[int],
    types: str,
    result_sizes: Sequence[int],
) -> list[torch.Tensor]:
    """The gradients of the inputs at the positions `inputs`, from `grads`, those of the outputs at `outputs`."""
    program_id, writes = receipt.tolist()
    trace, programs = traced.find(program_id)
    if writes != _writes_to_constants(trace):
        raise RuntimeError(f"{trace.name}: its backward needs a tensor that was changed in place after the forward")
    with no_grad(), Exchange(get_device(trace.forward.inputs[0].device)) as exchange:
        taken = exchange.take([*saved, *grads])
        seeds = dict(zip(outputs, taken[len(saved) :], strict=True))
        found = programs.backward(trace, taken[: len(saved)], list(map(seeds.get, range(len(trace.forward.outputs)))))
        present: dict[int, Tensor] = {position: each for position, each in enumerate(found) if each is not None}
        if list(present) != list(inputs):
            _refuse_other_results(trace.name)
        return list(map(exchange.give_unaliased, present.values()))


@backward.register_fake
def _fake_backward(
    receipt: Any, saved: Any, grads: Any, outputs: Any, inputs: Any, types: str, result_sizes: Any
) -> list[torch.Tensor]:
    return _empty(types, result_sizes, grads[0].device)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    tensors, plan_name, ctx.sizes, _, _ = inputs
    ctx.plan = plan = _find_plan(plan_name)
    ctx.shapes = [each.shape for each in tensors]
    values = [*tensors, *output]
    ctx.save_for_backward(output[-1], *(values[position] for position in plan.signature.saved))
    ctx.set_materialize_grads(False)
    flags = itertools.zip_longest(output, plan.signature.differentiable)
    ctx.mark_non_differentiable(*(each for each, is_differentiable in flags if not is_differentiable))


def _differentiate(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    function, arguments = ctx.plan.function, ctx.plan.arguments
    refuse_second_derivative(function.name)
    flags = zip(grads, ctx.plan.signature.differentiable, strict=False)
    given = {position: grad for position, (grad, is_wanted) in enumerate(flags) if is_wanted and grad is not None}
    with _disable_current_modes():
        trace = arguments.trace(function, list(map(shapes.example, ctx.sizes)))
        specs = (replicated(each.shape) if at in given else None for at, each in enumerate(trace.forward.outputs))
        program, layout, _ = trace.backward_for(tuple(specs))
    if any(value.base in {each.base for each in program.inputs} for step in program.steps for value in step.mutates):
        function.refuse_write("the gradient that its backward is given")
    inputs = [at for at, each in enumerate(unflatten(layout, iter(program.outputs))) if each is not None]
    found = {}
    if inputs:
        receipt, *saved = ctx.saved_tensors
        types = _describe((trace.forward.inputs[at].dtype, len(ctx.shapes[at])) for at in inputs)
        sizes = [size for at in inputs for size in ctx.shapes[at]]
        made = backward(receipt, saved, list(given.values()), list(given), inputs, types, sizes)
        found = dict(zip(inputs, made, strict=True))
    # PyTorch takes an empty list of sizes for a list of tensors, and wants a list back.
    others = (each if each == [] else None for each in ctx.needs_input_grad[1:])
    return list(map(found.get, range(len(ctx.shapes)))), *others


forward.register_autograd(_differentiate, setup_context=_setup_context)

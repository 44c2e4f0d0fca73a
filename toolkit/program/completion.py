"""Placement completion: from a few annotated tensors, the forward and reverse rules place all the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from toolkit.core import registry
from toolkit.core.creation import shard
from toolkit.core.op import Op
from toolkit.core.planning import ask_rule
from toolkit.core.reshard import move, spread
from toolkit.core.tensor import Tensor
from toolkit.program.guards import Guard
from toolkit.program.program import Program, Step, Value, present
from toolkit.program.static import StaticFunction, trace_once
from toolkit.program.trees import flatten, leaf_names, unflatten
from toolkit.program.wrapper import Wrapper, by_name
from toolkit.sharding import Mesh, Replicate, Shard, Spec
from toolkit.sharding.placements import Placement
from toolkit.sharding.rules import EinsumRule

Placements = Mapping[str, Sequence[Placement]]


def complete(
    function: Callable[..., Any],
    *args: Any,
    mesh: Mesh,
    placements: Placements,
    cuda_graph: bool = False,
    **kwargs: Any,
) -> StaticFunction:
    """Spread a function or a layer over a mesh, given example arguments and the placements of a few tensors.

    `placements` names arguments, parameters and outputs as the printed program does: "x", "up.weight", and "output"
    or "output.0". Tensors that are on the mesh already, and `reshard` calls in the function, count as annotations.
    The parameters are sharded in place, so make the optimizer afterwards. The result is like `to_static`'s, and its
    `placements` has every name.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh: got {mesh!r}, wanted a tk.Mesh")
    if not isinstance(placements, Mapping):
        raise TypeError(f"placements: got {placements!r}, wanted a dict from names to lists of placements")
    placed = _Placed(function, mesh)
    result = StaticFunction(placed, cuda_graph)
    owned = Guard([("", function), *by_name(function, args, kwargs).items()]).tensors
    arguments: list[Tensor] = []
    flatten((args, kwargs), arguments)
    loose = [each for each in owned if each.mesh is None and each._node is None and each not in set(arguments)]

    # The rules are asked on a trace in which whatever is not placed yet is replicated.
    originals = [each.detach() for each in loose]
    try:
        for each, original in zip(loose, originals, strict=True):
            _become(each, spread(original, mesh))
        trace = trace_once(placed, *args, **kwargs)
    finally:
        for each, original in zip(loose, originals, strict=True):
            _become(each, original)

    program, movable = trace.forward, set(loose)
    tensors = {value: each for value, each in zip(program.parameters, trace.parameters, strict=True) if each in owned}
    inputs = {value.name: _on_mesh(value, program) for value in program.inputs[: trace.argument_count]}
    parameters = {value.name: value for value in tensors}
    named = {**inputs, **parameters, **dict(zip(trace.output_names, program.outputs, strict=False))}
    given = {name: _annotation(name, named, mesh, wanted) for name, wanted in placements.items()}
    fixed = {value: value.spec for value in program.inputs}
    fixed |= {value: value.spec for value, each in tensors.items() if each not in movable}
    specs = _Completion(program, mesh, fixed | {named[name]: spec for name, spec in given.items()}).specs

    for value, each in tensors.items():
        if each._node is None and value in specs and each.spec != specs[value]:
            _become(each, shard(each, mesh, specs[value].placements))
            each.grad = None
    placed.inputs = {name: list(specs[value].placements) for name, value in inputs.items() if value in specs}
    placed.outputs = {name: list(given[name].placements) for name in trace.output_names if name in given}
    final = result.trace(*args, **kwargs)
    outputs = {name: value.placements for name, value in zip(final.output_names, final.forward.outputs, strict=False)}
    placed.placements = {**placed.inputs, **{value.name: each.placements for value, each in tensors.items()}, **outputs}
    return result


class _Placed(Wrapper):
    """A function whose arguments are put on the mesh, and whose annotated outputs are resharded."""

    _untraced = ("name", "mesh", "inputs", "outputs", "placements")

    def __init__(self, function: Callable[..., Any], mesh: Mesh) -> None:
        super().__init__(function)
        self.mesh = mesh
        self.inputs: Placements = {}
        self.outputs: Placements = {}
        self.placements: Placements = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = list(self._moved(by_name(self, args, kwargs), "", self.inputs, everything=True).values())
        result = self.__wrapped__(*named[: len(args)], **dict(zip(kwargs, named[len(args) :], strict=True)))
        return self._moved(result, "output", self.outputs, everything=False)

    def _moved(self, tree: Any, prefix: str, wanted: Placements, everything: bool) -> Any:
        tensors: list[Tensor] = []
        layout = flatten(tree, tensors)
        for index, name in enumerate(leaf_names(layout, prefix)):
            if name in wanted:
                target = Spec.from_placements(tensors[index].shape, self.mesh, wanted[name])
                tensors[index] = move(tensors[index], target, self.name, f"{name} is placed so")
            elif everything and tensors[index].mesh is None:
                tensors[index] = spread(tensors[index], self.mesh)
        return unflatten(layout, iter(tensors))


class _Completion:
    """Sweeps forward and back until nothing changes. A split is only ever added, so the first to arrive wins."""

    def __init__(self, program: Program, mesh: Mesh, fixed: dict[Value, Spec]) -> None:
        steps = [step for step in program.steps if all(value.spec.mesh == mesh for value in _values(step))]
        self._fixed = {
            step.outputs[0]: step.outputs[0].spec for step in steps if _is_asked_for(step) and step.outputs[0]
        }
        self._fixed |= {value: spec for value, spec in fixed.items() if spec.mesh == mesh}
        values = (*program.inputs, *program.parameters, *(value for step in program.steps for value in _values(step)))
        whole = [Replicate()] * mesh.ndim
        self.specs = {
            value: Spec.from_placements(value.shape, mesh, whole) for value in values if value.spec.mesh == mesh
        }
        self.specs |= self._fixed
        before = None
        while before != self.specs:
            before = dict(self.specs)
            for step in steps:
                self._forward(step)
            for step in reversed(steps):
                self._reverse(step)

    def _current(self, values: Iterable[Value | None]) -> list[Any]:
        return [value and self.specs[value] for value in values]

    def _ask(self, step: Step) -> Any:
        shapes = [None if value is None else value.shape for value in step.outputs]
        return ask_rule(step.origin, step.origin.rule, self._current(step.inputs), shapes, dict(step.attrs))

    def _forward(self, step: Step) -> None:
        if isinstance(step.origin, Op):
            inputs, outputs = self._ask(step)
            self._add_splits((*step.inputs, *step.outputs), (*inputs, *outputs))
        elif len(step.inputs) == 1:
            self._add_splits(step.outputs, self._current(step.inputs))

    def _reverse(self, step: Step) -> None:
        if not isinstance(step.origin, Op):
            if len(step.inputs) == 1:
                self._add_splits(step.inputs, self._current(step.outputs))
        elif isinstance(step.origin.rule, EinsumRule) and step.outputs:
            # A mesh axis on which the op already splits its work is left as it is.
            placed = filter(None, self._ask(step).inputs)
            busy = {dim for spec in placed for dim, each in enumerate(spec.placements) if isinstance(each, Shard)}
            inputs, _ = step.origin.rule.reverse(self._current(step.inputs), self._current(step.outputs), **step.attrs)
            self._add_splits(step.inputs, inputs, busy)

    def _add_splits(self, values: Sequence[Value | None], wanted: Sequence[Any], skipped: Iterable[int] = ()) -> None:
        for value, spec in zip(values, wanted, strict=True):
            if value is None or value in self._fixed:
                continue
            for dim, placement in enumerate(spec.placements):
                if (
                    isinstance(placement, Shard)
                    and dim not in skipped
                    and self.specs[value].placements[dim] == Replicate()
                ):
                    self.specs[value] = self.specs[value].placed(dim, placement)


def _values(step: Step) -> list[Value]:
    return present((*step.inputs, *step.outputs))


def _is_asked_for(step: Step) -> bool:
    """Whether this is a reshard in the function's text, and not one that an op's rule or a gradient brought about."""
    if step.mesh_axis is None or step.phase != "forward":
        return False
    return step.origin[1].op not in registry.ops


def _on_mesh(argument: Value, program: Program) -> Value:
    """An argument as the ops see it."""
    steps = (step for step in program.steps if step.op == "onto_mesh" and step.inputs == (argument,))
    return next((step.outputs[0] for step in steps), None) or argument


def _annotation(name: str, named: Mapping[str, Value], mesh: Mesh, placements: Sequence[Placement]) -> Spec:
    if name not in named:
        raise ValueError(f"placements: got the name {name!r}, wanted one of {', '.join(named)}")
    try:
        return Spec.from_placements(named[name].shape, mesh, placements)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _become(tensor: Tensor, other: Tensor) -> None:
    """Give a tensor other memory and placements, so that whatever refers to it follows."""
    tensor.spec, tensor._pieces, tensor._version, tensor._reshards = other.spec, other._pieces, other._version, None

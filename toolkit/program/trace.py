"""`Trace`: the forward and backward programs of one kind of call."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolkit.core.gradient_sums import sum_of
from toolkit.core.local_sums import has_local_sums, syncing
from toolkit.core.reducer import Reducer, placing
from toolkit.core.tape import Node, edge_of, first_uses, grad_enabled, no_grad, phase, propagate, setting
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.display import Displayable
from toolkit.dtypes import float32
from toolkit.program.guards import Guard
from toolkit.program.object_state import slot_values
from toolkit.program.observer import Observer
from toolkit.program.prefetch import prefetched_if_useful
from toolkit.program.program import Program, Step, Value, present
from toolkit.program.recorder import Recorder, Symbol, TraceError
from toolkit.program.scope import ScopePool
from toolkit.program.snapshots import Reading
from toolkit.program.trees import Layout, flatten, leaf_names, unflatten
from toolkit.sharding import Spec

_program_ids = itertools.count()


class Backward(NamedTuple):
    program: Program
    layout: Layout
    """Makes of the program's outputs a gradient, or None, for each input and then each parameter."""
    constants: dict[str, Tensor]
    """What it reads besides the forward program's parameters."""


class Trace(Displayable):
    """What `to_static` knows of a call: Paddle's `prog_attrs`.

    `forward` and `backward` are `Program`s; `backward` is None if no output takes a gradient. `parameters` holds the
    tensors for `forward.parameters`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[list[Tensor]], Any],
        arguments: Sequence[tuple[str, Tensor]],
        guard: Guard,
        is_reused: bool = True,
    ) -> None:
        self.name, self.guard, self.program_id = name, guard, next(_program_ids)
        self.scopes, self.argument_count = ScopePool(), len(arguments)
        self.aliases: list[int] = []
        """Which arguments the function saw as one tensor, or as a tensor that it holds: see `static.py`."""
        self._recorder = recorder = Recorder(name, guard.tensors, guard.unwatched.append)
        self._backwards: dict[tuple[Any, ...], Backward] = {}
        self._tracing = threading.Lock()
        self._observing = Observer(guard).active if is_reused else contextlib.nullcontext
        with recorder.active(), self._observing():
            stand_ins = [self._argument(*each) for each in arguments]
            self._results: list[Tensor] = []
            result = function(stand_ins)
            self.layout = flatten((result, list(recorder.grads_written.values())), self._results)
            outputs = tuple(map(recorder.value_of, self._results))
        self.output_names = leaf_names(flatten(result, []), "output")

        # An owner of a gradient is a captured tensor, or an argument by its position.
        position = {stand_in: index for index, stand_in in enumerate(stand_ins)}
        self.grads_read = [
            (position.get(owner, owner), layout, [(part.spec, part.dtype) for part in parts])
            for owner, layout, parts in recorder.grads_read
        ]
        self.grads_written: list[Any] = [position.get(owner, owner) for owner in recorder.grads_written]
        recorder.arguments.clear()

        for owner, setting_name in recorder.settings_read:
            guard.watch(setting_name.lstrip("_"), Reading(slot_values, owner, [setting_name]))
        self.settings_changed = [
            key[1].lstrip("_")
            for key, old in recorder.settings_read.items()
            if recorder.settings_written.get(key, old) != old
        ]
        """The settings that it reads and then changes, so that the next call needs another trace."""

        self.parameters = list(recorder.captured.values())
        guard.add_tensors([each for each in self.parameters if each not in guard.tensors])
        self._sources: list[Any] = [*stand_ins, *[None] * (len(recorder.inputs) - len(stand_ins)), *self.parameters]
        self.differentiable = [
            index < len(self.output_names) and self._leads_back(each) for index, each in enumerate(self._results)
        ]
        if any(wanted and each.retains_grad for wanted, each in zip(self.differentiable, self._results, strict=True)):
            raise TraceError(f"{name} calls retain_grad on a result whose backward runs outside it; call it there")
        self.forward = Program(
            f"{name} forward",
            tuple(recorder.inputs),
            tuple(recorder.captured),
            prefetched_if_useful(recorder.steps),
            outputs,
        )
        self._reshards = recorder.reshards
        self.backward: Program | None = None
        if any(self.differentiable):
            self._add_backward()

    def _argument(self, name: str, real: Tensor) -> Tensor:
        stand_in = self._recorder.stand_in(name, real, real._device)
        stand_in._requires_grad = real._requires_grad
        if real._node is not None:
            stand_in._node = Node(name, [], 1, lambda grad: [])
            self._recorder.outside_nodes.add(stand_in._node)
        self._recorder.arguments[stand_in] = real
        return stand_in

    @staticmethod
    def _leads_back(result: Tensor) -> bool:
        """False too of a loss on which the function has called `backward` itself."""
        return grad_enabled.get() and result._requires_grad and (result._node is None or bool(result._node.backward))

    def _add_backward(self) -> None:
        outputs = zip(self.forward.outputs, self.differentiable, strict=True)
        specs = tuple(value.spec.reduced() if wanted else None for value, wanted in outputs)
        self.backward = self._backward_if_possible(specs)
        # If some output cannot take a gradient, the others still may.
        singly = (tuple(spec if at == index else None for at, spec in enumerate(specs)) for index in range(len(specs)))
        programs = [self.backward] if self.backward else filter(None, map(self._backward_if_possible, singly))
        read = dict.fromkeys(value for program in programs for value in (*program.restored, *program.parameters))
        constants = set(self._recorder.captured) - set(self.forward.parameters)
        self.forward = dataclasses.replace(self.forward, saved=tuple(each for each in read if each not in constants))

    def _backward_if_possible(self, grad_specs: tuple[Spec | None, ...]) -> Program | None:
        try:
            return self.backward_for(grad_specs).program
        except RuntimeError:
            # Such as an op that has no backward. As in eager code, that is an error only once backward is called.
            return None

    def backward_for(self, grad_specs: tuple[Spec | None, ...], unrounded: tuple[int, ...] = ()) -> Backward:
        """The backward program for output gradients that are placed so, or absent; at `unrounded`, in float32.

        Tracing each case keeps the result, and the collectives, those of the eager call.
        """
        is_meshed = any(spec and spec.mesh.ndim for spec in grad_specs)
        places = not is_meshed or (syncing.get() and (self.backward is None or not has_local_sums(self.parameters)))
        with self._tracing:
            if (key := (grad_specs, unrounded, places)) not in self._backwards:
                with self._recorder.active(), self._observing(), no_grad(), setting(phase, "backward"):
                    self._backwards[key] = self._trace_backward(*key)
            return self._backwards[key]

    def _trace_backward(
        self, grad_specs: tuple[Spec | None, ...], unrounded: tuple[int, ...], places: bool
    ) -> Backward:
        recorder = self._recorder
        recorder.steps, recorder.inputs = [], []
        recorder.reshards = {source: dict(copies) for source, copies in self._reshards.items()}
        roots, grads = [], []
        outputs_and_specs = zip(self.output_names, self.forward.outputs, grad_specs, strict=False)
        for index, (name, value, spec) in enumerate(outputs_and_specs):
            if spec is not None:
                kind = dataclasses.replace(value, spec=spec, dtype=float32 if index in unrounded else value.dtype)
                roots.append(self._results[index])
                grads.append(recorder.stand_in(f"{name}.grad", kind, get_device(value.device)))
        uses = first_uses(roots, recorder.outside_nodes)
        reducer, reached, sources = Reducer(uses), {}, set(self._sources)

        def on_leaf(leaf: Tensor, terms: list[Any]) -> None:
            if leaf in sources and places:
                reducer.add(leaf, placing(leaf, terms))
            elif leaf in sources:
                reached[leaf] = sum_of(terms)

        reached |= propagate(roots, grads, True, recorder.outside_nodes, False, on_leaf, uses)
        reached |= reducer.finish()
        found = [reached.pop(edge_of(source), None) for source in self._sources]
        results: list[Tensor] = []
        layout = flatten(found, results)
        outputs = tuple(map(recorder.value_of, results))

        read = _read_from_outside(recorder.inputs, recorder.steps, outputs)
        parameters = tuple(value for value in read if value in recorder.captured)
        restored = tuple(value for value in read if value not in recorder.captured)
        program = Program(
            f"{self.name} backward",
            tuple(recorder.inputs),
            parameters,
            prefetched_if_useful(recorder.steps),
            outputs,
            (),
            restored,
        )
        known = set(self.forward.parameters)
        return Backward(
            program, layout, {value.name: recorder.captured[value] for value in parameters if value not in known}
        )

    def incoming_grads(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        """The parts of the gradients that the function reads, or None if they are not as when it was traced."""
        found: list[Tensor] = []
        for owner, layout, kinds in self.grads_read:
            grad = arguments[owner] if type(owner) is int else owner
            parts: list[Tensor] = []
            if (
                flatten(getattr(grad, "_grad", None), parts) != layout
                or [(part.spec, part.dtype) for part in parts] != kinds
            ):
                return None
            found += parts
        return found

    def deliver(self, outputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> Any:
        """Set the gradients and settings that the function set, and return what it returned."""
        for (target, name), value in self._recorder.settings_written.items():
            setattr(target, name, value)
        result, grads = unflatten(self.layout, iter(outputs))
        for owner, grad in zip(self.grads_written, grads, strict=True):
            (arguments[owner] if type(owner) is int else owner)._grad = grad
        return result

    def __repr__(self) -> str:
        return "\n\n".join(repr(program) for program in (self.forward, self.backward) if program is not None)


def _read_from_outside(inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value]) -> list[Value]:
    made = {*inputs, *(value for step in steps for value in step.outputs)}
    read = [*(value for step in steps for value in present(step.inputs)), *outputs]
    return [value for value in dict.fromkeys(read) if value not in made]


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor._pieces, Symbol)

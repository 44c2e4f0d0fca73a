"""`Recorder`: turns what `core` would have done into steps."""

from __future__ import annotations

import contextlib
import itertools
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NoReturn

from toolkit.comm import buckets
from toolkit.comm.ledger import Cause
from toolkit.core import recording
from toolkit.core.apply import execute
from toolkit.core.exchange import take_exchange
from toolkit.core.planning import Plan
from toolkit.core.precision import EXACT
from toolkit.core.reshard import take_step
from toolkit.core.tape import Node, phase, setting
from toolkit.core.tensor import Tensor, Version
from toolkit.ops.memory.op import clone
from toolkit.program.program import Step, Value, present
from toolkit.program.trees import Layout, flatten, leaf_names, unflatten
from toolkit.program.user_code import is_library
from toolkit.sharding import reshard as reshard_plans
from toolkit.sharding.exchange import Exchange
from toolkit.sharding.routes import Route


class TraceError(RuntimeError):
    """A function did something that no program can repeat."""


class Symbol:
    """Stands where a traced tensor's pieces would be."""

    def __init__(self, recorder: object, value: Value) -> None:
        self.trace_mark, self.value = recorder, value

    def _no_data(self, *index: Any) -> NoReturn:
        raise TraceError(
            f"{self.value} was made while tracing and holds no data; a traced function must return what it computes"
        )

    __getitem__ = __iter__ = _no_data


class Recorder:
    """Implements `toolkit.core.recording.Recorder`. `names` gives the tensors that the function closes over theirs."""

    def __init__(self, function_name: str, names: Mapping[Tensor, str], cannot_watch: Callable[[str], None]) -> None:
        self.cannot_watch = cannot_watch
        self.function_name, self._names = function_name, names
        self.steps: list[Step] = []
        self.inputs: list[Value] = []
        self.captured: dict[Value, Tensor] = {}
        """The real tensors that the steps read."""
        self.outside_nodes: set[Node] = set()
        self.grads_read: list[tuple[Tensor, Layout, list[Tensor]]] = []
        """Each `.grad` that was read before it was written: its owner, its layout, and the stand-ins for its parts."""
        self.grads_written: dict[Tensor, Any] = {}
        self.arguments: dict[Tensor, Tensor] = {}
        """The real tensor behind each argument's stand-in, for as long as the function runs."""
        self.reshards: dict[Tensor, dict[Any, Any]] = {}
        self.settings_read: dict[tuple[Any, str], Any] = {}
        self.settings_written: dict[tuple[Any, str], Any] = {}
        self._grads: dict[Tensor, Any] = {}
        self._values: dict[Any, Value] = {}
        self._bases: dict[Version, str] = {}
        self._write_counts: dict[Version, int] = {}
        self._taken: set[str] = set()
        self._numbers = itertools.count()
        self._mark = object()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Record the block. In it, real tensors have the write counts of the trace and not their own."""
        self._swap_write_counts()
        try:
            with setting(recording.recorder, self):
                yield
        finally:
            self._swap_write_counts()

    def _swap_write_counts(self) -> None:
        for version, count in self._write_counts.items():
            self._write_counts[version], version.writes = version.writes, count

    def stand_in(self, name: str, like: Any, device: Any) -> Tensor:
        """A new input of the program, with the Spec and the dtype of `like`."""
        tensor = Tensor(like.spec, like.dtype, device, [])
        self.inputs.append(self._define(tensor, name))
        return tensor

    def _new_value(self, tensor: Tensor, name: str | None) -> Value:
        unique = name or f"%{next(self._numbers)}"
        while unique in self._taken:
            unique = f"{name}#{next(self._numbers)}"
        self._taken.add(unique)
        return Value(unique, tensor.spec, tensor.dtype, tensor.device, self._bases.setdefault(tensor._version, unique))

    def _define(self, tensor: Tensor, name: str | None = None) -> Value:
        value = self._new_value(tensor, name)
        tensor._pieces = Symbol(self._mark, value)  # type: ignore[assignment]
        return value

    def value_of(self, tensor: Tensor, name: str = "constant") -> Value:
        pieces: Any = tensor._pieces
        if isinstance(pieces, Symbol):
            return pieces.value if pieces.trace_mark is self._mark else pieces._no_data()
        # A detached tensor is the same value; one that takes a gradient must be its own.
        memory = (id(pieces), tensor.spec)
        key = tensor if tensor._requires_grad else memory
        if key not in self._values:
            value = self._values[key] = self._new_value(tensor, self._names.get(tensor) or name)
            self._values.setdefault(memory, value)
            self._write_counts.setdefault(tensor._version, tensor._version.writes)
            self.captured[value] = tensor
            if tensor._node is not None:
                self.outside_nodes.add(tensor._node)
        return self._values[key]

    def _add(
        self, op: str, run: Callable[..., Any], inputs: Iterable[Any], outputs: Iterable[Any], **details: Any
    ) -> None:
        read = tuple(None if tensor is None else self.value_of(tensor) for tensor in inputs)
        made = tuple(None if tensor is None else self._define(tensor) for tensor in outputs)
        self.steps.append(Step(op, read, made, run, phase.get(), **details))

    def op(self, plan: Plan, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]) -> None:
        op = plan.op
        named = {
            name: self.value_of(each, name) for name, each in zip(op.inputs, inputs, strict=True) if each is not None
        }
        flops = op.count_flops(plan.input_types, plan.output_types, attrs)
        self._add(
            op.name,
            lambda *tensors: execute(plan, tensors, attrs),
            inputs,
            outputs,
            attrs=attrs,
            mutates=tuple(present(map(named.get, op.mutates))),
            flops=flops,
            flops_per_device=_slowest_flops(plan, attrs, flops),
            origin=op,
            allow_tf32=plan.precision != EXACT,
            plan=plan,
        )

    def reshard(self, step: reshard_plans.Step | Route, cause: Cause, source: Tensor, moved: Tensor) -> None:
        dtype = moved.dtype
        self._add_transfer(step, cause, lambda tensor: [take_step(step, cause, tensor, dtype)], [source], moved)

    def exchange(self, route: Exchange, cause: Cause, rows: Tensor, counts: Tensor, moved: Tensor) -> None:
        self._add_transfer(route, cause, lambda *given: [take_exchange(route, cause, *given)], [rows, counts], moved)

    def _add_transfer(
        self,
        step: reshard_plans.Step | Route | Exchange,
        cause: Cause,
        run: Any,
        inputs: Sequence[Tensor],
        moved: Tensor,
    ) -> None:
        mesh, group = step.source.mesh, buckets.current.get()
        self._add(
            "slice_shard" if step.kind == "slice" else step.kind,
            run,
            inputs,
            [moved],
            collective=step.kind if step.communicates else None,
            mesh_axis=mesh.axis_names[step.dim],
            bytes_per_device=-(-step.bytes_sent(inputs[0].dtype.itemsize, moved.dtype.itemsize) // mesh.size),
            reason=cause.reason,
            origin=(step, cause),
            bucket=group.number if group and step.communicates else None,
        )

    def call(self, name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        self._add(name, lambda *tensors: [function(*tensors)], inputs, [result])
        return result

    def constant(self, data: Tensor) -> Tensor:
        """Copied on each run, since the function may return it or write to it."""
        self.value_of(data)
        return clone(data)

    def reshards_of(self, source: Tensor) -> dict[Any, Any]:
        return self.reshards.setdefault(source, {})

    def read_grad(self, owner: Tensor) -> Any:
        if owner not in self._grads:
            parts: list[Tensor] = []
            layout = flatten(self.arguments.get(owner, owner)._grad, parts)
            names = leaf_names(layout, f"{self._names.get(owner) or self.value_of(owner).name}.grad") if parts else []
            stand_ins = [self.stand_in(name, part, part._device) for name, part in zip(names, parts, strict=True)]
            self._grads[owner] = unflatten(layout, iter(stand_ins))
            if self.outlives_call(owner):
                self.grads_read.append((owner, layout, stand_ins))
        return self._grads[owner]

    def write_grad(self, owner: Tensor, grad: Any) -> None:
        self._grads[owner] = grad
        if self.outlives_call(owner):
            self.grads_written[owner] = grad

    def read_setting(self, owner: Any, name: str) -> Any:
        if (owner, name) in self.settings_written:
            return self.settings_written[owner, name]
        return self.settings_read.setdefault((owner, name), getattr(owner, name))

    def write_setting(self, owner: Any, name: str, value: Any) -> None:
        self.settings_written[owner, name] = value

    def outlives_call(self, tensor: Tensor) -> bool:
        return tensor in self.arguments or not isinstance(tensor._pieces, Symbol)

    def refuse(self, action: str, advice: str) -> NoReturn:
        stack = traceback.extract_stack()
        frame = next((each for each in reversed(stack) if not is_library(each.filename)), stack[0])
        raise TraceError(
            f"{self.function_name} {action} while it is traced, which a program cannot repeat. {advice}.\n"
            f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
        )


def _slowest_flops(plan: Plan, attrs: dict[str, Any], flops: int) -> int:
    """A step waits for its slowest device. By default that has the largest shard; replicas repeat their work."""
    if plan.op.flops_per_device:
        return int(plan.op.flops_per_device(*plan.placed.inputs, **attrs))
    shares: dict[int, Fraction] = {}
    for spec in filter(None, (*plan.placed.inputs, *plan.placed.outputs)):
        for length, dims in zip(spec.shape, spec.splits, strict=True):
            for dim in dims:
                whole, length = length, -(-length // spec.mesh.shape[dim])
                shares.setdefault(dim, Fraction(length, whole or 1))
    return math.ceil(flops * math.prod(shares.values()))

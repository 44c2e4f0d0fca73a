"""A function's traced programs, laid out as the flat lists of tensors that a custom op takes and returns."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tape import grad_enabled, setting
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.devices.base import Device
from toolkit.dtypes import int64
from toolkit.ops.memory.op import full
from toolkit.program.executor import executor_cache
from toolkit.program.program import Program, Value
from toolkit.program.static import StaticFunction, trace_once
from toolkit.program.trace import Trace
from toolkit.program.trees import Layout, flatten, unflatten
from toolkit.pytorch.function import Function
from toolkit.sharding.spec import replicated

_KEY = replicated((2,))


class Leaf(NamedTuple):
    """A tensor among the arguments; or, with no dtype, an integer that may be symbolic."""

    dtype: np.dtype | None
    ndim: int = 1
    wants_grad: bool = False


class Arguments(NamedTuple):
    """All that a call says, but for its sizes: the leaves' shapes and values, joined in one list."""

    layout: Layout
    leaves: tuple[Leaf, ...]
    device: Device
    is_recording: bool
    key_count: int = 0

    def trace(self, function: Function, sizes: Sequence[int], is_reused: bool = True) -> Trace:
        remaining = iter(sizes)
        leaves: list[Any] = []
        for dtype, ndim, wants_grad in self.leaves:
            shape = tuple(itertools.islice(remaining, ndim))
            if dtype is None:
                leaves.append(shape[0])
            else:
                leaves.append(Tensor(replicated(shape), dtype, self.device, []).requires_grad_(wants_grad))
        keys = [Tensor(_KEY, int64, self.device, []) for _ in range(self.key_count)]
        given = (function, unflatten(self.layout, iter(leaves)), keys)
        if function.static is None:
            function.static = StaticFunction(_run)
            function.static.name = function.name
        with setting(grad_enabled, self.is_recording):
            return function.static.trace(*given) if is_reused else trace_once(_run, *given)


def _run(function: Function, arguments: Any, keys: list[Tensor]) -> tuple[Any, int]:
    """The result, and the number of random keys that it needs. The keys are inputs, which makes the op pure."""
    drawn = itertools.count()

    def draw_key(device: str) -> Tensor:
        index = next(drawn)
        return keys[index].to(device) if index < len(keys) else full(_KEY, 0, int64, get_device(device))

    inputs: list[Tensor] = []
    flatten(arguments, inputs)
    layout, outputs = function.run(arguments, inputs, draw_key)
    return unflatten(layout, iter(outputs)), next(drawn)


def split_layout(layout: Layout) -> tuple[Layout, int]:
    """From a trace's layout: that of the function's result, and the number of random keys."""
    markers = [Tensor(_KEY, int64, get_device("meta"), [])]
    (result, key_count), _ = unflatten(layout, itertools.cycle(markers))
    return flatten(result, []), key_count


class Signature(NamedTuple):
    """All that a compiled graph assumes of a trace, but for the sizes."""

    result_layout: Layout
    types: tuple[tuple[np.dtype, int], ...]
    """The dtype and number of axes of each result: the function's outputs, then the other values to save."""
    differentiable: tuple[bool, ...]
    saved: tuple[int, ...]
    """What backward needs, as positions in the inputs followed by the results."""


class Programs:
    """Runs a trace. A block of memory is saved once, however many views of it backward reads."""

    def __init__(self, function: Function, trace: Trace) -> None:
        forward = trace.forward
        written = {value.base for step in forward.steps for value in step.mutates}
        if written & {value.base for value in forward.inputs}:
            function.refuse_write()
        if written & {value.base for value in forward.parameters} or trace.grads_read or trace.grads_written:
            raise RuntimeError(
                f"{function.name}: it updates a toolkit tensor that it closes over, and a compiled graph may drop or "
                "repeat a call; call it outside torch.compile"
            )
        self.function_name, self.results = function.name, list(forward.outputs)
        holders: dict[str, int] = {}
        for position, value in enumerate((*forward.inputs, *forward.outputs)):
            holders.setdefault(value.base, position)
        self.saved = [value for value in forward.saved if value not in forward.parameters]
        for value in self.saved:
            if value.spec != replicated(value.shape) or value.device != forward.inputs[0].device:
                raise RuntimeError(
                    f"{function.name}: it saves {value} on another device or on a mesh; do not compile it"
                )
            if value.base not in holders:
                holders[value.base] = len(forward.inputs) + len(self.results)
                self.results.append(value)
        self.bases = list(dict.fromkeys(value.base for value in self.saved))
        self.sizes = tuple(size for value in self.results for size in value.shape)
        self.signature = Signature(
            trace.layout,
            tuple((value.dtype, len(value.shape)) for value in self.results),
            tuple(trace.differentiable),
            tuple(map(holders.__getitem__, self.bases)),
        )

    def forward(self, trace: Trace, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(trace.forward.fed_names, (*inputs, *trace.parameters), strict=True))
        return _execute(trace.forward, values, self.results, saves=True)

    def backward(self, trace: Trace, saved: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each input. A sparse one is made dense, since a compiled graph has no other kind."""
        program, layout, constants = trace.backward_for(tuple(None if grad is None else grad.spec for grad in grads))
        values = {value.name: each for value, each in zip(trace.forward.parameters, trace.parameters, strict=True)}
        holders = dict(zip(self.bases, saved, strict=True))
        for value in self.saved:
            holder = holders[value.base]
            pieces = [holder._pieces[0].reshape(value.shape)]
            values[value.name] = Tensor(value.spec, value.dtype, holder._device, pieces, holder._version)
        values.update(zip(program.fed_names, (grad for grad in grads if grad is not None), strict=False), **constants)
        found = unflatten(layout, iter(_execute(program, values, program.outputs, saves=False)))
        return [each.to_dense() if isinstance(each, SelectedRows) else each for each in found]


_programs: weakref.WeakKeyDictionary[Trace, Programs] = weakref.WeakKeyDictionary()
_traces: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()
"""By `program_id`, which is how backward finds the very trace that forward ran."""


def programs_of(function: Function, trace: Trace) -> Programs:
    if trace not in _programs:
        _programs[trace], _traces[trace.program_id] = Programs(function, trace), trace
    return _programs[trace]


def find(program_id: int) -> tuple[Trace, Programs]:
    if (trace := _traces.get(program_id)) is None:
        raise RuntimeError("to_torch: backward came after its function, or the trace of its forward, was dropped")
    return trace, _programs[trace]


def _execute(program: Program, values: dict[str, Tensor], wanted: Sequence[Value], saves: bool) -> list[Tensor]:
    executor_cache.get(program, program.devices, saves).run(values)
    return [values[value.name] for value in wanted]

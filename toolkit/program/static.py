"""`to_static`: a function that is traced once for each kind of call, and then runs as one node of the tape."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from toolkit.core.arguments import check_integer
from toolkit.core.creation import host_values, tensor
from toolkit.core.local_sums import syncing
from toolkit.core.recording import recorder, replay_log
from toolkit.core.tape import grad_enabled, record, retaining
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.devices.base import Device
from toolkit.program.graphs import GraphAttrs, GraphState
from toolkit.program.guards import Guard
from toolkit.program.recorder import TraceError
from toolkit.program.run import require_any_grad, run_forward, run_program_grad
from toolkit.program.scope import Scope
from toolkit.program.trace import Trace, is_traced
from toolkit.program.trees import AnyArray, Fixed, Layout, flatten, leaf_names, unflatten
from toolkit.program.wrapper import Wrapper, by_name
from toolkit.sharding.spec import replicated


class StaticFunction(Wrapper):
    """What `to_static` returns.

    `cuda_graph_state` and `cuda_graph_dispatch_key` may be set between calls. `trace_count` counts the traces made.
    """

    _untraced = (
        "name",
        "_traces",
        "_lock",
        "_was_unstable",
        "trace_count",
        "max_traces",
        "cuda_graph_state",
        "cuda_graph_dispatch_key",
    )

    def __init__(self, function: Callable[..., Any], cuda_graph: bool = False, max_traces: int = 64) -> None:
        super().__init__(function)
        if not isinstance(cuda_graph, bool):
            raise TypeError(f"cuda_graph: got {cuda_graph!r}, wanted True or False")
        self.max_traces = check_integer("max_traces", max_traces, least=1)
        self.cuda_graph_state = GraphState.AUTO if cuda_graph else GraphState.DISABLE
        self.cuda_graph_dispatch_key = 0
        self._forget()

    def _forget(self) -> None:
        self.trace_count = 0
        self._traces: list[tuple[Any, Trace]] = []
        self._lock = threading.RLock()
        self._was_unstable = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces for itself, since a trace is bound to the original's tensors."""
        return {name: value for name, value in vars(self).items() if name not in ("_traces", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @property
    def traces(self) -> list[Trace]:
        """The cached traces, the one last used first."""
        return [trace for _, trace in self._traces]

    def trace(self, *args: Any, **kwargs: Any) -> Trace:
        """The programs for such a call. Nothing is run."""
        return self._find(args, kwargs, are_examples=True)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recorder.get() or replay_log.get():  # it becomes part of the enclosing trace or recomputed block
            return self._call_inline(args, kwargs)
        trace, data, grads = self._find(args, kwargs)
        pairs = zip(data, trace.forward.inputs, strict=False)
        x = [each if isinstance(each, Tensor) else tensor(each, device=value.device) for each, value in pairs] + grads
        graph = GraphAttrs(self.cuda_graph_state, self.cuda_graph_dispatch_key)
        scope = trace.scopes.take(graph.dispatch_key if graph.state else None)
        wants_grad = any(trace.differentiable) and require_any_grad(x, trace.parameters)
        outputs = run_forward(x, trace.parameters, scope, wants_grad, trace, graph)
        if wants_grad:
            tracked = [each if wanted else None for each, wanted in zip(outputs, trace.differentiable, strict=True)]
            record(self.name, [*x, *trace.parameters], tracked, _AwaitedBackward(trace, scope, graph))
        return trace.deliver(outputs, x)

    def _call_inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layout, data = _arguments(args, kwargs)
        if not all(isinstance(each, Tensor) for each in data):
            device = _device_for(data, Guard([("", self.__wrapped__)])).name
            tensors = {id(each): each if isinstance(each, Tensor) else tensor(each, device=device) for each in data}
            args, kwargs = unflatten(layout, (tensors[id(each)] for each in data))
        return self.__wrapped__(*args, **kwargs)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], are_examples: bool = False
    ) -> tuple[Trace, list[Any], list[Tensor]]:
        """The trace, the tensors and arrays among the arguments, and the gradients that the function reads."""
        layout, data = _arguments(args, kwargs)
        key = (grad_enabled.get(), syncing.get(), layout, *map(_kind, data))
        with self._lock:
            for index, (known, trace) in enumerate(self._traces):
                fits = known == key and trace.aliases == _aliases(data, trace.guard, are_examples)
                if fits and trace.guard.holds() and (grads := trace.incoming_grads(data)) is not None:
                    if trace.guard.unwatched:  # found in a backward that was traced later
                        continue
                    self._traces.insert(0, self._traces.pop(index))
                    return trace, data, grads
            trace = self._make_trace(layout, data, are_examples)
            if self._is_stable(trace):
                # A trace whose tensors have been replaced would only keep them alive.
                reachable = trace.guard.tensors.keys()
                useful = [each for each in self._traces if each[0] != key or each[1].guard.tensors.keys() <= reachable]
                self._traces = [(key, trace), *useful[: self.max_traces - 1]]
            return trace, data, trace.incoming_grads(data) or []

    def _make_trace(self, layout: Layout, data: list[Any], are_examples: bool, is_reused: bool = True) -> Trace:
        args, kwargs = unflatten(layout, iter(data))
        named = by_name(self, args, kwargs)
        fixed = [(name, each) for name, value in named.items() for each in _fixed_parts(flatten(value, [], AnyArray))]
        roots = [("", self.__wrapped__), *fixed]
        guard = Guard(roots)
        device, aliases = _device_for(data, guard), _aliases(data, guard, are_examples)
        examples = [
            each if isinstance(each, Tensor) else Tensor(replicated(each.shape), each.dtype, device, [])
            for each in data
        ]
        names = leaf_names(flatten(named, [], AnyArray), "")
        self.trace_count += 1

        def call(stand_ins: list[Tensor]) -> Any:
            pairs = zip(data, aliases, strict=True)
            return self._call_with(layout, [each if alias == id(each) else stand_ins[alias] for each, alias in pairs])

        trace = Trace(self.name, call, list(zip(names, examples, strict=True)), guard, is_reused)
        trace.aliases = aliases
        if not guard.holds():
            for kept, name in Guard(roots).tensors.items():
                if is_traced(kept) and kept not in guard.tensors:
                    raise TraceError(
                        f"{self.name} stores a tensor in {name}; return it, or write it in place with copy_"
                    )
        return trace

    def _call_with(self, layout: Layout, stand_ins: list[Tensor]) -> Any:
        args, kwargs = unflatten(layout, iter(stand_ins))
        result = self.__wrapped__(*args, **kwargs)
        after: list[Any] = []
        if flatten((args, kwargs), after, AnyArray) != layout or list(map(id, after)) != list(map(id, stand_ins)):
            raise TraceError(f"{self.name} changes a list, dict or record that it was given; return the new values")
        return result

    def _is_stable(self, trace: Trace) -> bool:
        """A program cannot change Python state or read what no guard can watch, so such a call is traced each time."""
        if trace.guard.unwatched:
            sources = ", ".join(dict.fromkeys(trace.guard.unwatched))
            advice = "so it is traced on every call; pass what it gets from there as an argument"
            warnings.warn(f"{self.name} uses {sources}, which to_static cannot watch, {advice}", stacklevel=4)
            return False
        is_stable = trace.guard.holds() and not trace.settings_changed
        if not is_stable and self._was_unstable:
            changed = ", ".join([*trace.guard.changes(), *trace.settings_changed])
            warnings.warn(f"{self.name} changes {changed} when it runs, so it is traced on every call", stacklevel=4)
        self._was_unstable = not is_stable
        return is_stable

    def __repr__(self) -> str:
        return f"<to_static({self.name}): {len(self._traces)} traces>"


class _AwaitedBackward:
    """The backward of a traced call's tape node. It frees the scope if it is dropped without having run."""

    def __init__(self, trace: Trace, scope: Scope, graph: GraphAttrs) -> None:
        self._trace, self._graph = trace, graph
        self._scope: Scope | None = scope

    def __call__(self, *out_grad: Any) -> list[Any]:
        scope, retain = self._scope, retaining.get()
        if scope is None:
            raise RuntimeError(f"backward: the values that {self._trace.name} saved were freed by a failed backward")
        self._scope = scope if retain else None
        x_grad, params_grad = run_program_grad(out_grad, scope, self._trace, self._graph, retain_graph=retain)
        return x_grad + params_grad

    def __del__(self) -> None:
        if self._scope is not None:
            self._scope._release()


def to_static(function: Callable[..., Any] | None = None, *, cuda_graph: bool = False, max_traces: int = 64) -> Any:
    """Trace a function or a layer into programs that stand in for it. Also a decorator, with or without options.

    A call is traced again when its shapes, dtypes, placements or other arguments differ, or the Python state that it
    can reach has changed; the latest `max_traces` are kept. Arrays become tensors.
    With `cuda_graph`, the first call warms up, the second captures a graph, and later ones replay it.
    """
    if function is None:
        return functools.partial(to_static, cuda_graph=cuda_graph, max_traces=max_traces)
    return StaticFunction(function, cuda_graph, max_traces)


def trace_once(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Trace:
    """A trace that is only to be read. Nothing follows the Python as it runs, which takes half the time."""
    return StaticFunction(function)._make_trace(*_arguments(args, kwargs), are_examples=True, is_reused=False)


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Layout, list[Any]]:
    data: list[Any] = []
    layout = flatten((args, kwargs), data, AnyArray)
    values = {id(each): each if isinstance(each, Tensor) else host_values(each, name="argument") for each in data}
    return layout, [values[id(each)] for each in data]


def _device_for(data: list[Any], guard: Guard) -> Device:
    """As in an op call, arrays go to the device of the tensors that they meet."""
    return next((each._device for each in (*data, *guard.tensors) if isinstance(each, Tensor)), None) or get_device()


def _aliases(data: list[Any], guard: Guard, are_examples: bool) -> list[int]:
    """For each argument, the position at which it first stands; or its id, if the function also holds it.

    Examples count as distinct unless the code can tell, so that `run_program` can be given any tensors.
    """
    if are_examples and not guard.tests_identity:
        return list(range(len(data)))
    first: dict[int, int] = {}
    return [
        id(each) if isinstance(each, Tensor) and each in guard.held else first.setdefault(id(each), position)
        for position, each in enumerate(data)
    ]


def _kind(data: Any) -> tuple[Any, ...]:
    if isinstance(data, Tensor):
        return data.spec, data.dtype, data._device, data._requires_grad, data._node is None
    return data.shape, data.dtype


def _fixed_parts(layout: Layout) -> Sequence[Any]:
    if layout is None or type(layout) is Fixed:
        return [] if layout is None else [layout.value]
    return [layout[0], *(part for child in layout[2] for part in _fixed_parts(child))]  # a record's class has state

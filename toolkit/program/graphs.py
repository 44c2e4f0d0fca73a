"""Runs a program as a captured graph: warm-up, capture on fixed buffers, and replay."""

from __future__ import annotations

import contextvars
import enum
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.comm import buckets, communicator, ledger
from toolkit.comm.base import Communicator, Flight, Transfer
from toolkit.core.arguments import check_integer
from toolkit.core.creation import from_pieces
from toolkit.core.exchange import send_rows
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.program.executor import Executor, run_schedule
from toolkit.program.program import Program, Step, present
from toolkit.program.scope import Scope
from toolkit.sharding.exchange import Exchange


class GraphState(enum.IntEnum):
    """Paddle's `cuda_graph_state`, and AUTO, which goes through the three by itself."""

    DISABLE = 0
    WARMUP = 1
    CAPTURE = 2
    REPLAY = 3
    AUTO = 4


@dataclass(frozen=True)
class GraphAttrs:
    """Paddle's `cuda_graph_attrs`. Each dispatch key gets graphs of its own."""

    state: GraphState | int = GraphState.DISABLE
    dispatch_key: int = 0

    def __post_init__(self) -> None:
        check_integer("cuda_graph_state", self.state, GraphState.DISABLE.value, GraphState.AUTO.value)
        check_integer("cuda_graph_dispatch_key", self.dispatch_key)


def run_as_graph(program: Program, executor: Executor, scope: Scope, attrs: GraphAttrs) -> list[Tensor] | None:
    """The outputs of a replay, or None if this run is to go op by op."""
    if len(program.devices) > 1:
        raise ValueError(f"cuda_graph: {program.name} uses {' and '.join(program.devices)}, wanted one device")
    graphs, key, values = executor.graphs.setdefault(scope, {}), attrs.dispatch_key, scope._values
    if attrs.state == GraphState.WARMUP or (attrs.state == GraphState.AUTO and key not in graphs):
        graphs.setdefault(key, None)
        return None
    if program.devices in ((), ("meta",)) or _writes_to_an_alias(program, executor, values):
        return None
    graph = graphs.get(key)
    if graph is None and attrs.state == GraphState.REPLAY:
        raise RuntimeError(
            f"cuda_graph_state: got REPLAY, but {program.name} has no graph for dispatch key {key} in this scope; "
            "run it with CAPTURE first"
        )
    if graph is None or not graph.is_bound_to(values):
        graphs[key] = graph = None  # its buffers can serve the new one
        graphs[key] = graph = CapturedProgram(program, executor, values)
    return graph.replay(values)


def _writes_to_an_alias(program: Program, executor: Executor, values: dict[str, Any]) -> bool:
    """A graph works on copies of its inputs, which would hide a write to memory that goes by two names."""
    if not executor.written:
        return False
    inputs = {value.name: values[value.name]._version for value in program.inputs}
    written = {name: values[name]._version for name in executor.written if values.get(name) is not None}
    if inputs.keys().isdisjoint(written):
        return not set(written.values()).isdisjoint(inputs.values())
    versions = [values[name]._version for name in program.fed_names]
    return any(versions.count(version) > 1 for name, version in inputs.items() if version in written.values())


class CapturedProgram:
    """One graph. Inputs are copied into its buffers and outputs out of them; all else it reads where it lies."""

    def __init__(self, program: Program, executor: Executor, values: dict[str, Any]) -> None:
        self._device = get_device(program.devices[0])
        self._inputs = {value.name: _empty_like(values[value.name]) for value in program.inputs}
        bound = {value.name: values[value.name] for value in (*program.parameters, *program.restored)}
        self._bound_names, self._bound_pieces = list(bound), [tensor._pieces for tensor in bound.values()]
        self._written = [name for name in (*self._inputs, *bound) if name in executor.written]
        self._entries = {id(step): functools.partial(ledger.record, *step.transfer) for step in program.collectives}
        """What puts each collective in the ledger."""

        # With versions of their own, so that a capture, in which nothing runs, counts as no write.
        fixed = self._inputs | {
            name: Tensor(each.spec, each.dtype, each._device, each._pieces) for name, each in bound.items()
        }
        # In a context of its own, too, where no ledger is open.
        self._graph = contextvars.Context().run(self._capture, executor, fixed)
        self._outputs = [fixed[value.name] for value in program.outputs]
        self._saved = {
            value.name: fixed[value.name]
            for value in program.saved
            if value.name in executor.kept and value.name not in bound
        }

    def _capture(self, executor: Executor, fixed: dict[str, Any]) -> Any:
        with self._device.capture() as graph:
            perform = functools.partial(_capture_step, graph, self._entries)
            run_schedule(executor.schedule, fixed, perform, functools.partial(_capture_start, graph))
            for name in executor.kept:  # whatever is still arriving is waited for inside the graph
                list(getattr(fixed.get(name), "_pieces", ()))
        return graph

    def is_bound_to(self, values: dict[str, Any]) -> bool:
        return all(map(operator.is_, [values[name]._pieces for name in self._bound_names], self._bound_pieces))

    def replay(self, values: dict[str, Any]) -> list[Tensor]:
        for name, buffer in self._inputs.items():
            _copy(buffer, values[name]._pieces)
        self._graph.launch()
        for name in self._written:
            if name in self._inputs:
                _copy(values[name], self._inputs[name]._pieces)
            values[name]._note_write()
        for record in self._entries.values():
            record()
        values.update(self._saved)
        return [_duplicate(output) for output in self._outputs]


def _capture_step(graph: Any, entries: dict[int, Any], step: Step, inputs: list[Tensor]) -> Sequence[Any]:
    """The host starts a collective that is between processes or uneven, so the graph is cut around it."""
    is_uneven = bool(step.collective) and isinstance(step.origin[0], Exchange)
    if not step.collective or (not is_uneven and (inputs[0].spec.mesh.comm == "local" or buckets.current.get())):
        return step.run(*inputs)
    source, (exchange, cause), (result,) = inputs[0], step.origin, present(step.outputs)
    target, pieces = _empty(result.spec, result.dtype, source._device), [list(each._pieces) for each in inputs]

    def send_uneven() -> None:
        received, sent = send_rows(exchange, *inputs)
        entries[id(step)] = functools.partial(ledger.record_uneven, exchange, sent, cause)
        _copy(target, received)

    def send() -> None:
        _copy(target, communicator(exchange.mesh).run(exchange, source._device, pieces[0], result.dtype))

    if source._pieces or target._pieces:
        graph.cut(send_uneven if is_uneven else send)
    return [target]


def _capture_start(graph: Any, link: Communicator, device: Any, bucket: Sequence[Transfer]) -> Flight:
    """One cut starts the bucket, and another, before its first use, waits for it."""
    in_flight: list[Flight] = []
    targets = [_empty(step.target, dtype, device) for step, _, dtype in bucket]
    held = [each._replace(pieces=graph.off_loan(tuple(each.pieces))) for each in bucket]

    def start() -> None:
        in_flight[:] = [link.start(device, held)]

    def wait() -> None:
        for target, pieces in zip(targets, in_flight.pop()(), strict=True):
            _copy(target, pieces)

    def cut_to_wait() -> list[list[Any]]:
        graph.cut(wait)
        lent = [list(target._pieces) for target in targets]
        for target in targets:  # the graph's pool may then lend that memory again
            target._pieces = graph.off_loan(tuple(target._pieces))
        return lent

    graph.cut(start)
    return cut_to_wait


def _empty_like(model: Tensor) -> Tensor:
    return _empty(model.spec, model.dtype, model._device)


def _empty(spec: Any, dtype: Any, device: Any) -> Tensor:
    return from_pieces(spec, dtype, device, lambda rank: device.empty(spec.region(rank)[1], dtype))


def _copy(target: Tensor, pieces: Sequence[Any]) -> None:
    for into, out_of in {
        id(into): (into, out_of) for into, out_of in zip(target._pieces, pieces, strict=True)
    }.values():
        target._device.copy_whole(into, out_of)


def _duplicate(source: Tensor) -> Tensor:
    device, copies = source._device, {}
    for piece in source._pieces:
        if id(piece) not in copies:
            copies[id(piece)] = device.empty(piece.shape, piece.dtype)
            device.copy_whole(copies[id(piece)], piece)
    return Tensor(source.spec, source.dtype, device, [copies[id(piece)] for piece in source._pieces])

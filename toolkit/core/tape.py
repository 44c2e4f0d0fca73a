"""The tape: it remembers which backward function belongs to which result, and calls them in reverse."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from toolkit.comm.ledger import running_layer
from toolkit.core.gradient_sums import gathered, terms_in, total_of
from toolkit.core.recording import ReplayLog
from toolkit.core.tensor import Tensor, clock

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
phase: ContextVar[str] = ContextVar("phase", default="forward")
retaining: ContextVar[bool] = ContextVar("retaining", default=False)
"""Whether the backward pass in progress must leave saved values in place."""


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorated function, in which nothing is recorded for backward."""
    return setting(grad_enabled, False)


class Node:
    """One recorded call. An edge leads to ``(node, output index)``, to a leaf tensor, or nowhere."""

    __slots__ = (
        "__weakref__",
        "backward",
        "edges",
        "is_passed",
        "layer",
        "log",
        "name",
        "only_places",
        "output_count",
        "retained",
        "reusable",
        "time",
    )

    def __init__(self, name: str, inputs: Sequence[Any], output_count: int, backward: Callable[..., Any]) -> None:
        self.name, self.output_count, self.time = name, output_count, next(clock)
        self.backward: Callable[..., Any] | None = backward
        self.layer = running_layer.get()
        self.edges = []
        for value in inputs:
            self.edges.append(edge_of(value))
        self.log: ReplayLog | None = None  # of the recomputed block that makes its saved values again
        self.retained: tuple[tuple[int, Any], ...] = ()  # the outputs that keep their gradients, held weakly
        self.reusable = False  # true of a node that saves nothing, and that several forward passes may share
        self.only_places = False  # true of a reshard, which a sparse gradient passes by
        self.is_passed = False  # true of one that dense gradients pass by too


def edge_of(value: Tensor | None) -> Any:
    if value is None or not value._requires_grad:
        return None
    return value if value._node is None else (value._node, value._output_index)


def is_recorded(inputs: Sequence[Tensor | None]) -> bool:
    if grad_enabled.get():
        for value in inputs:
            if value is not None and value._requires_grad:
                return True
    return False


def record(
    name: str, inputs: Sequence[Any], outputs: Sequence[Any], backward: Callable[..., Any], log: ReplayLog | None = None
) -> None:
    """If a gradient is wanted, note that ``backward(*output gradients)`` gives those of `inputs`."""
    if is_recorded(inputs):
        node = Node(name, inputs, len(outputs), backward)
        node.log = log
        for index, output in enumerate(outputs):
            if output is not None:
                output._node, output._output_index, output._requires_grad = node, index, True


class _Restored(list[ReplayLog]):
    """The recomputed blocks that a backward pass is inside, outermost first."""

    def move_to(self, node: Node) -> None:
        while self and node.time < self[-1].started:
            self.pop().release()
        self._enter(node.log)

    def _enter(self, log: ReplayLog | None) -> None:
        if log is not None and log not in self:
            self._enter(log.outer)
            if log.restore():
                self.append(log)

    def close(self) -> None:
        while self:
            self.pop().release()


def _passes(edge: Any, is_dense: bool, ends: Container[Node]) -> bool:
    if type(edge) is not tuple or not (edge[0].is_passed if is_dense else edge[0].only_places):
        return False
    return not edge[0].retained and edge[0] not in ends


def first_uses(roots: Sequence[Tensor], ends: Container[Node] = ()) -> dict[Tensor, int]:
    """The leaves behind `roots`, each with the time of its first use: once backward is past that, it is complete."""
    found: dict[Tensor, int] = {}
    pending = [root._node for root in roots if root._node is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        for edge in () if node in ends else node.edges:
            if type(edge) is tuple and edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
            elif isinstance(edge, Tensor):
                found[edge] = min(node.time, found.get(edge, node.time))
    return found


def propagate(
    roots: Sequence[Tensor],
    grads: Sequence[Any],
    retain_graph: bool = False,
    ends: Container[Node] = (),
    with_retained: bool = False,
    on_leaf: Callable[[Tensor, list[Any]], None] | None = None,
    complete_at: Mapping[Tensor, int] | None = None,
) -> list[tuple[Any, Any]]:
    """Walk the tape back from `roots` to leaves and to the nodes in `ends`. Return each such edge with its gradient.

    With `with_retained`, the results that have asked for their gradients count as leaves too.
    `on_leaf` takes the leaves instead, each with the terms of its gradient: at the end, or as `complete_at` allows.
    """
    # What has arrived at each output of a node, and at each leaf: None, one gradient, or a `GradientSum`.
    waiting: dict[Node, list[Any]] = {}
    latest_first: list[tuple[int, Node]] = []
    reached: dict[Any, Any] = {}

    def send(edges: Sequence[Any], gradients: Sequence[Any]) -> None:
        for edge, grad in zip(edges, gradients, strict=True):
            if grad is None:
                continue
            is_dense = isinstance(grad, Tensor)
            while _passes(edge, is_dense, ends):
                edge = edge[0].edges[0]  # it stays as it is, and is placed when it reaches its leaf
            if edge is None:
                continue
            if type(edge) is not tuple or edge[0] in ends:
                reached[edge] = gathered(reached[edge], grad) if edge in reached else grad
                continue
            node, index = edge
            if node not in waiting:
                waiting[node] = [None] * node.output_count
                heapq.heappush(latest_first, (-node.time, node))
            arrived, dense = waiting[node], grad if is_dense else grad.to_dense()
            arrived[index] = dense if arrived[index] is None else gathered(arrived[index], dense)

    restored = _Restored()
    awaited = sorted(complete_at.items(), key=lambda pair: pair[1]) if complete_at else []
    with (
        no_grad(),
        setting(phase, "backward"),
        setting(retaining, retain_graph),
        setting(running_layer, ""),
        contextlib.closing(restored),
    ):
        send([edge_of(root) for root in roots], grads)
        while latest_first:
            node = heapq.heappop(latest_first)[1]
            if node.backward is None:
                raise RuntimeError(
                    f"backward: the values that {node.name} saved were freed by an earlier backward; "
                    "pass retain_graph=True to that one"
                )
            if restored or node.log:
                restored.move_to(node)
            running_layer.set(node.layer)
            totals = waiting.pop(node)
            for index in range(node.output_count):
                totals[index] = total_of(totals[index])
            for index, find in node.retained if with_retained else ():
                if totals[index] is not None and (result := find()) is not None:
                    reached[result] = gathered(reached[result], totals[index]) if result in reached else totals[index]
            send(node.edges, node.backward(*totals))
            del totals
            if not retain_graph and not node.reusable:
                node.backward = node.log = None
            while awaited and on_leaf and (not latest_first or awaited[-1][1] > -latest_first[0][0]):
                if (leaf := awaited.pop()[0]) in reached:
                    on_leaf(leaf, terms_in(reached.pop(leaf)))
        running_layer.set("")
        for leaf in [edge for edge in reversed(reached) if type(edge) is not tuple] if on_leaf else ():
            on_leaf(leaf, terms_in(reached.pop(leaf)))  # type: ignore[misc]
        return [(edge, total_of(each)) for edge, each in reached.items()]

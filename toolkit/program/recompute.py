"""`recompute`: keep only a block's inputs, and run it again when backward gets there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from toolkit.core.random import key_source
from toolkit.core.tape import Node, edge_of, grad_enabled, propagate, setting
from toolkit.core.tensor import Tensor, clock
from toolkit.program.trees import flatten, unflatten
from toolkit.program.wrapper import Wrapper


class Recomputed(Wrapper):
    """What `recompute` returns."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not grad_enabled.get():
            return self.__wrapped__(*args, **kwargs)
        second_pass = _SecondPass(self.name, self.__wrapped__, (args, kwargs))
        draw, started = key_source.get(), next(clock)

        def draw_and_keep(device: str) -> Tensor:
            second_pass.keys.append(draw(device))
            return second_pass.keys[-1]

        # The first pass is taped only to learn what it depends on. Its tape, with all that it saved, ends here.
        results: list[Tensor] = []
        with setting(key_source, draw_and_keep):
            layout = flatten(self.__wrapped__(*args, **kwargs), results)
        node = Node(f"recompute({self.name})", [], len(results), second_pass)
        node.edges = _edges_before(started, results)
        second_pass.expect(node.edges, results)
        outputs = [result.detach() for result in results]
        for index, (result, output) in enumerate(zip(results, outputs, strict=True)):
            if result._requires_grad:
                output._node, output._output_index, output._requires_grad = node, index, True
        return unflatten(layout, iter(outputs))


class _SecondPass:
    """The backward of a recomputed call."""

    def __init__(self, name: str, function: Callable[..., Any], arguments: Any) -> None:
        self._name, self._function = name, function
        self._tensors: list[Tensor] = []
        self._layout = flatten(arguments, self._tensors)
        self._write_counts = [(tensor._version, tensor._version.writes) for tensor in self._tensors]
        self.keys: list[Tensor] = []

    def expect(self, edges: list[Any], results: Sequence[Tensor]) -> None:
        self._edges, self._specs = edges, [result.spec for result in results]
        self._write_counts += [(edge._version, edge._version.writes) for edge in edges if isinstance(edge, Tensor)]

    def __call__(self, *grads: Any) -> list[Any]:
        if any(version.writes != writes for version, writes in self._write_counts):
            raise RuntimeError(f"recompute({self._name}): an input or a weight was changed in place after the forward")
        keys = self.keys[::-1]
        results: list[Tensor] = []
        args, kwargs = unflatten(self._layout, iter(self._tensors))
        with setting(grad_enabled, True), setting(key_source, lambda device: keys.pop() if keys else self._differs()):
            flatten(self._function(*args, **kwargs), results)
        if keys or [result.spec for result in results] != self._specs:
            self._differs()
        roots = [_without_data(result) for result in results]
        results.clear()
        found = dict(propagate(roots, grads, ends={edge[0] for edge in self._edges if not isinstance(edge, Tensor)}))
        return [found.get(edge) for edge in self._edges]

    def _differs(self) -> Any:
        raise RuntimeError(f"recompute({self._name}): the second pass differs from the first; was its mode changed?")


def _without_data(result: Tensor) -> Tensor:
    """Only the result's place on the tape, so that its memory is free while the gradients are worked out."""
    if result._node is None:
        return result
    root = Tensor(result.spec, result.dtype, result._device, [])
    root._node, root._output_index, root._requires_grad = result._node, result._output_index, True
    return root


def _edges_before(started: int, results: Sequence[Tensor]) -> list[Any]:
    """The leaves, and the results of older nodes, to which the tape leads from `results`."""
    found: dict[Any, None] = {}
    seen: set[Node] = set()
    pending = list(map(edge_of, results))
    while pending:
        edge = pending.pop()
        if edge is None:
            continue
        if isinstance(edge, Tensor) or edge[0].time < started:
            found[edge] = None
        elif edge[0] not in seen:
            seen.add(edge[0])
            pending += edge[0].edges
    return list(found)


def recompute(function: Callable[..., Any]) -> Any:
    """A function or a layer that saves nothing for backward but its arguments, at the price of a second forward.

    The second pass gets the random keys of the first. It repeats any other side effect, so the block must have none.
    It works in eager code and inside `to_static` alike.
    """
    return Recomputed(function)

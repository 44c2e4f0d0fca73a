"""`Tensor.backward`: walks the tape, and adds what reaches each leaf to its `.grad`."""

from __future__ import annotations

import threading
from collections.abc import Container, Sequence
from typing import Any

from toolkit.core.gradient_sums import added, sum_of
from toolkit.core.local_sums import syncing, terms_of, with_terms
from toolkit.core.recording import recorder
from toolkit.core.reducer import Reducer, placing
from toolkit.core.seams import functions
from toolkit.core.sliced import end_trail
from toolkit.core.tape import first_uses, no_grad, phase, propagate, setting
from toolkit.core.tensor import LocalSum, Tensor, clock

_accumulating = threading.RLock()  # several threads may add to one `.grad`


def backward(root: Tensor, grad: Any = None, retain_graph: bool = False) -> None:
    if not root._requires_grad:
        raise RuntimeError("backward: this tensor depends on none that has requires_grad=True, or came from no_grad()")
    seed, started, tracing = _seed(root, grad), next(clock), recorder.get()
    ends: Container[Any] = tracing.outside_nodes if tracing else ()
    uses = first_uses([root], ends) if root.mesh else {}
    reducer, placed, summed = Reducer(uses), {}, []

    def on_leaf(leaf: Tensor, terms: list[Any]) -> None:
        if not syncing.get() and leaf._node is None and _can_wait(terms):
            with _accumulating:
                leaf.grad = with_terms(leaf._held_grad(), terms)
        elif type(held := leaf._held_grad()) is LocalSum and _can_wait(terms):
            summed.append(leaf)
            reducer.add(leaf, placing(leaf, terms_of(with_terms(held, terms))))
        elif leaf.mesh or any(term.mesh for term in terms):
            reducer.add(leaf, placing(leaf, terms))
        else:
            placed[leaf] = sum_of(terms)

    if propagate([root], [seed], retain_graph, ends, True, on_leaf, uses) and tracing:
        tracing.refuse("calls backward through ops that ran before it", "Detach its inputs, or call backward outside")
    end_trail()
    with no_grad(), setting(phase, "backward"):
        placed |= reducer.finish()
        for leaf in summed:
            leaf.grad = leaf._held_grad().placed
        add_to_grads(placed, started)


def _can_wait(terms: list[Any]) -> bool:
    return all(isinstance(term, Tensor) and term.mesh for term in terms)


def settle(leaves: Sequence[Tensor]) -> None:
    """Reduce what `no_sync` has left on these leaves."""
    local = {leaf: held for leaf in leaves if type(held := leaf._held_grad()) is LocalSum}
    if local:
        reducer, started = Reducer(local), next(clock)
        with no_grad(), setting(phase, "backward"):
            for leaf, held in local.items():
                reducer.add(leaf, placing(leaf, terms_of(held)))
            gradients = reducer.finish()
            for leaf, held in local.items():
                leaf.grad = held.placed
            add_to_grads(gradients, started)


def add_to_grads(gradients: dict[Tensor, Any], started: int) -> None:
    """Empties `gradients`, which are placed like their leaves. Memory older than `started` may be someone else's."""
    taken = set()
    while gradients:
        leaf, gradient = gradients.popitem()
        with _accumulating:
            if type(held := leaf._held_grad()) is LocalSum:
                settle([leaf])
                held = leaf._held_grad()
            if held is not None:
                if (total := added(held, gradient)) is not held:
                    leaf.grad = total
            elif isinstance(gradient, Tensor):
                # `.grad` is updated in place later, so it must not share memory with anything else.
                is_shared = gradient._version.created < started or gradient._version in taken
                taken.add(gradient._version)
                leaf.grad = gradient.clone() if is_shared else gradient
            else:
                leaf.grad = gradient


def _seed(root: Tensor, grad: Any) -> Tensor:
    if grad is None:
        if root.size != 1:
            raise ValueError(f"grad: got None for a tensor of shape {root.shape}, wanted an array of that shape")
        return functions.full(root.spec.reduced(), 1, root.dtype, root._device)
    with no_grad():
        return functions.conform("grad", grad, root)

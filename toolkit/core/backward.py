"""`Tensor.backward`: walks the tape, and adds what reaches each leaf to its `.grad`."""

from __future__ import annotations

import threading
from typing import Any

from toolkit.core.gradient_sums import added
from toolkit.core.recording import recorder
from toolkit.core.reshard import place_gradient
from toolkit.core.seams import functions
from toolkit.core.tape import no_grad, phase, propagate, setting
from toolkit.core.tensor import Tensor, clock

_accumulating = threading.RLock()  # several threads may add to one `.grad`


def backward(root: Tensor, grad: Any = None, retain_graph: bool = False) -> None:
    if not root._requires_grad:
        raise RuntimeError("backward: this tensor depends on none that has requires_grad=True, or came from no_grad()")
    seed = _seed(root, grad)
    started, taken = next(clock), set()
    tracing = recorder.get()
    gradients = propagate([root], [seed], retain_graph, tracing.outside_nodes if tracing else (), with_retained=True)
    if tracing and not all(isinstance(edge, Tensor) for edge, _ in gradients):
        tracing.refuse("calls backward through ops that ran before it", "Detach its inputs, or call backward outside")
    with no_grad(), setting(phase, "backward"):
        while gradients:
            leaf, gradient = gradients.pop()
            if type(gradient) is not Tensor or gradient.spec.key != leaf.spec.key or gradient.dtype != leaf.dtype:
                gradient = placed_like(leaf, gradient)
            with _accumulating:
                if (held := leaf._held_grad()) is not None:
                    if (total := added(held, gradient)) is not held:
                        leaf.grad = total
                elif isinstance(gradient, Tensor):
                    # `.grad` is updated in place later, so it must not share memory with anything else.
                    is_shared = gradient._version.created < started or gradient._version in taken
                    taken.add(gradient._version)
                    leaf.grad = gradient.clone() if is_shared else gradient
                else:
                    leaf.grad = gradient


def placed_like(leaf: Tensor, gradient: Any) -> Any:
    return place_gradient(gradient, leaf) if isinstance(gradient, Tensor) else gradient.placed_like(leaf)


def _seed(root: Tensor, grad: Any) -> Tensor:
    if grad is None:
        if root.size != 1:
            raise ValueError(f"grad: got None for a tensor of shape {root.shape}, wanted an array of that shape")
        return functions.full(root.spec.reduced(), 1, root.dtype, root._device)
    with no_grad():
        return functions.conform("grad", grad, root)

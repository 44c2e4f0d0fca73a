"""What a pipeline traces: the loss of one microbatch, its backward, and the reductions that follow the last one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolkit.core.local_sums import syncing
from toolkit.core.recording import recorder
from toolkit.core.reducer import Placing, Reducer, placing, reducing
from toolkit.core.reshard import gather, place_gradient, spread
from toolkit.core.tape import first_uses, grad_enabled, no_grad, phase, propagate, setting
from toolkit.core.tensor import Tensor
from toolkit.ops.loss.cross_entropy.op import cross_entropy
from toolkit.ops.memory.op import full
from toolkit.program.trace import is_traced

SUM = "sum_microbatches"
"""The step that adds up a value over the microbatches. Those that depend on it run once."""


class Owners:
    """The leaves that got gradients. A trace keeps an object that it cannot open as it is."""

    def __init__(self, dense: Sequence[Tensor], sparse: Sequence[Tensor]) -> None:
        self.dense, self.sparse = dense, sparse


class Results(NamedTuple):
    loss: Tensor
    owners: Owners
    dense: list[Any]
    """Of the whole batch: a gradient for each owner, or under `no_sync` a list of its terms."""
    sparse: list[Any]
    """This and the next are of one microbatch."""
    inputs: list[Tensor | None]


def loss_of(model: Any, loss: Callable[..., Tensor] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    if loss is None and callable(getattr(model, "loss", None)):
        found = model.loss(*args, **kwargs)
    elif len(args) < 2:
        raise TypeError(f"Pipeline: got {len(args)} arguments, wanted the model's inputs and then the labels")
    elif loss is None and args[-1].dtype.kind not in "iu":
        raise TypeError(
            f"loss: the default is cross-entropy, but the labels are {args[-1].dtype}; give loss=f(output, labels)"
        )
    else:
        found = (loss or cross_entropy)(model(*args[:-1], **kwargs), args[-1])
    if not isinstance(found, Tensor) or found.size != 1:
        raise ValueError(f"loss: got {getattr(found, 'shape', type(found).__name__)}, wanted a tensor with one element")
    return found


def one_microbatch(model: Any, loss: Any, reduce_each: bool, share: Tensor, /, *args: Any, **kwargs: Any) -> Results:
    """`share` is the microbatch's weight in the loss."""
    value = loss_of(model, loss, args, kwargs)
    value = value * share.astype(value.dtype)
    total = _summed(value.detach())
    found = _backward(value, reduce_each) if grad_enabled.get() else ({}, {})
    with no_grad(), setting(phase, "backward" if grad_enabled.get() else "forward"):
        whole = gather(total, "Pipeline", "every rank gets the loss")
    dense, others = found
    sparse = {leaf: grad for leaf, grad in others.items() if not is_traced(leaf)}
    inputs = [others.get(each) if isinstance(each, Tensor) else None for each in args]
    owners = Owners(list(dense), list(sparse))
    return Results(
        spread(whole, value.mesh.whole) if value.mesh else whole,
        owners,
        list(dense.values()),
        list(sparse.values()),
        inputs,
    )


def _summed(term: Tensor) -> Tensor:
    tracing = recorder.get()
    assert tracing is not None
    return tracing.call(SUM, lambda each: each, [term], Tensor(term.spec, term.dtype, term._device, []))


def _backward(loss: Tensor, reduce_each: bool) -> tuple[dict[Tensor, Any], dict[Tensor, Any]]:
    tracing, others = recorder.get(), {}
    assert tracing is not None
    if not loss.requires_grad:
        raise RuntimeError(
            "Pipeline: the loss depends on no tensor that has requires_grad=True; to evaluate, use tk.no_grad()"
        )
    uses = first_uses([loss], tracing.outside_nodes)
    reducer = Reducer(uses)

    def finishing(leaf: Tensor, terms: list[Tensor]) -> Placing:
        if reduce_each:
            terms = list(map(_summed, (yield from reducing(leaf, terms))))
        return (yield from placing(leaf, terms)) if syncing.get() else terms

    def on_leaf(leaf: Tensor, terms: list[Any]) -> None:
        if is_traced(leaf) or not any(isinstance(term, Tensor) for term in terms):
            placed = [
                place_gradient(term, leaf) if isinstance(term, Tensor) else term.placed_like(leaf) for term in terms
            ]
            others[leaf] = sum(placed[1:], placed[0])
        else:
            dense = [term if isinstance(term, Tensor) else term.to_dense() for term in terms]
            reducer.add(leaf, finishing(leaf, dense if reduce_each else list(map(_summed, dense))))

    seed = full(loss.spec.reduced(), 1, loss.dtype, loss._device)
    if propagate([loss], [seed], False, tracing.outside_nodes, False, on_leaf, uses):
        tracing.refuse("uses the result of an op that ran before it", "Compute that inside the model, or detach it")
    with no_grad(), setting(phase, "backward"):
        return reducer.finish(), others

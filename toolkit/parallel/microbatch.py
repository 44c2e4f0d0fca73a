"""What a pipeline traces: the loss of one microbatch, its backward, and the reductions that follow the last one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolkit.core.creation import as_tensors
from toolkit.core.local_sums import syncing
from toolkit.core.recording import recorder
from toolkit.core.reducer import Placing, Reducer, placing, reducing
from toolkit.core.reshard import gather, place_gradient, spread
from toolkit.core.tape import first_uses, grad_enabled, no_grad, phase, propagate, setting
from toolkit.core.tensor import Tensor
from toolkit.nn.points import entered
from toolkit.ops.loss.cross_entropy.op import cross_entropy, in_microbatch
from toolkit.ops.memory.op import full
from toolkit.parallel.shares import Shares, summed
from toolkit.program.trace import is_traced
from toolkit.program.trees import flatten, unflatten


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


class Options(NamedTuple):
    """What a `Pipeline` was given."""

    model: Any
    loss: Callable[..., Tensor] | None
    weight: Callable[..., Any] | None
    microbatches: int
    reduce_each: bool


def loss_of(model: Any, loss: Callable[..., Tensor] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    if loss is None and callable(getattr(model, "loss", None)):
        found = model.loss(*args, **kwargs)
    else:
        others = {name: each for name, each in kwargs.items() if name != "labels"}
        inputs, labels = (args, kwargs["labels"]) if "labels" in kwargs else (args[:-1], args[-1] if args else None)
        if not inputs and not others:
            raise TypeError("Pipeline: wanted the model's inputs, and then the labels: last, or as labels=")
        if loss is None and getattr(getattr(labels, "dtype", None), "kind", "") != "i":
            kind = getattr(labels, "dtype", type(labels).__name__)
            raise TypeError(
                f"loss: the default is cross-entropy, but the labels are {kind}; give loss=f(output, labels)"
            )
        found = (loss or cross_entropy)(model(*inputs, **others), labels)
    if not isinstance(found, Tensor) or found.size != 1:
        raise ValueError(f"loss: got {getattr(found, 'shape', type(found).__name__)}, wanted a tensor with one element")
    return found


def _split_as_planned(model: Any, first: Any) -> Any:
    """The batch is split here, since a `loss` may go round the model's own call, and the argument may be a dict."""
    constraint = model._constraints.get("input")
    if constraint is None or not constraint.is_default:
        return first
    tensors: list[Tensor] = []
    layout, last = flatten(first, tensors), max(getattr(each, "axis", 0) for each in constraint.placements.values())
    return unflatten(layout, (model._placed("input", each) if each.ndim > last else each for each in tensors))


def one_microbatch(step: Options, /, *args: Any, **kwargs: Any) -> Results:
    shares, is_cut = Shares(step.microbatches), step.microbatches > 1
    with setting(in_microbatch, shares if is_cut and step.weight is None else None), setting(entered, set()):
        placed = [*(_split_as_planned(step.model, each) for each in args[:1]), *args[1:]]
        value = loss_of(step.model, step.loss, placed, kwargs)
    if is_cut and step.weight is not None:
        count = as_tensors(value, step.weight(*args, **kwargs))[1]
        if count is None or count.size != 1:
            raise ValueError(f"weight: it gave {getattr(count, 'shape', None)}, wanted one number")
        value = shares.by_count(value, count.reshape(()))
    elif is_cut:
        value = shares.by_labels(value, kwargs.get("labels", args[-1] if len(args) > 1 else None))
    value, reduce_each = value / step.microbatches if is_cut else value, step.reduce_each
    total = summed(value.detach())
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
            terms = list(map(summed, (yield from reducing(leaf, terms))))
        return (yield from placing(leaf, terms)) if syncing.get() else terms

    def on_leaf(leaf: Tensor, terms: list[Any]) -> None:
        if is_traced(leaf) or not any(isinstance(term, Tensor) for term in terms):
            placed = [
                place_gradient(term, leaf) if isinstance(term, Tensor) else term.placed_like(leaf) for term in terms
            ]
            others[leaf] = sum(placed[1:], placed[0])
        else:
            dense = [term if isinstance(term, Tensor) else term.to_dense() for term in terms]
            reducer.add(leaf, finishing(leaf, dense if reduce_each else list(map(summed, dense))))

    seed = full(loss.spec.reduced(), 1, loss.dtype, loss._device)
    if propagate([loss], [seed], False, tracing.outside_nodes, False, on_leaf, uses):
        tracing.refuse("uses the result of an op that ran before it", "Compute that inside the model, or detach it")
    with no_grad(), setting(phase, "backward"):
        return reducer.finish(), others

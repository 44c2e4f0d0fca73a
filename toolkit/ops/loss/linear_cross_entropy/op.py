"""The op gives the terms of `cross_entropy` for each chunk of the vocabulary, as [chunks, ...].

A chunk's logits live only in scratch, and backward computes them again. Each vocabulary shard has as many chunks, so
the chunks are split as the vocabulary is, and merging them reduces a few numbers for each token.
"""

from __future__ import annotations

import math
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.ops.elementwise.functions import exp
from toolkit.ops.loss.cross_entropy.op import check_reduction, reduced_loss, row_type
from toolkit.ops.loss.linear_cross_entropy import launch
from toolkit.ops.norm.layer_norm.op import check_types
from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import Notation

MAX_CHUNK_LOGITS, MIN_CHUNKS, MIN_CHUNK_WORDS = 2**24, 16, 256


def _infer(
    x: TensorType, weight: TensorType, labels: TensorType, *, words: int, shards: tuple[int, ...], ignore_index: int
) -> tuple[TensorType, ...]:
    """A chunk has at most `words` words. `shards` has the sizes of the mesh axes that may split the vocabulary."""
    check_given(x=x, weight=weight)
    check_dtype("x", x)
    check_dtype("weight", weight, x.dtype)
    check_shape("x", x, *x.shape[:-1], "width")
    check_shape("weight", weight, "vocabulary", x.shape[-1])
    row = row_type(TensorType((*x.shape[:-1], weight.shape[0]), x.dtype), labels, ignore_index)
    chunks = math.prod(shards) * launch.chunks_per_shard(weight.shape[0], check_integer("words", words, 1), shards)
    return (TensorType((chunks, *row.shape), row.dtype),) * 4


def _infer_grad(*inputs: TensorType, wants: tuple[bool, bool] = (True, True), **attrs: Any) -> tuple[Any, ...]:
    check_types(_infer(*inputs[:3], **attrs)[0], **dict(zip(grad_op.inputs[3:], inputs[3:], strict=True)))
    return tuple(kind if is_wanted else None for kind, is_wanted in zip(inputs, wants, strict=False))


def _notation(text: str, x: Spec, shards: tuple[int, ...]) -> Notation:
    """In `text`, T stands for the tokens' axes. The vocabulary and the chunks share v."""

    def veto(letter: str, counts: tuple[int, ...]) -> str | None:
        counts = tuple(count for count in counts if count > 1)
        return None if letter != "v" or counts == shards[: len(counts)] else "the split would cut a chunk of words"

    return Notation(text.replace("T", "blmnopqr"[: x.ndim - 1]), veto=veto, order=(1, 0, 2))


@einsum_rule
def _rule(x: Spec, *others: Spec, shards: tuple[int, ...], **attrs: Any) -> Notation:
    return _notation("T1,v1,T->vT,vT,vT,vT", x, shards)


@einsum_rule
def _grad_rule(x: Spec, *others: Spec, shards: tuple[int, ...], **attrs: Any) -> Notation:
    return _notation("T1,v1,T,vT,vT,vT->T1,v1", x, shards)


def _backward(call: Call, total_grad: Tensor | None, picked_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    given: Any = picked_grad if total_grad is None else total_grad
    grads = [given * 0 if grad is None else grad for grad in (total_grad, picked_grad)]
    wants = call.wants("x"), call.wants("weight")
    return *grad_op(call.x, call.weight, call.labels, call.largest, *grads, wants=wants, **call.attrs), None


grad_op: Op = Op(
    "linear_cross_entropy_grad",
    inputs=("x", "weight", "labels", "largest", "total_grad", "picked_grad"),
    outputs=("x_grad", "weight_grad"),
    infer=_infer_grad,
    cuda=launch.backward,
    cpu=launch.backward,
    rule=_grad_rule,
    integer_inputs=("labels",),
    flops=lambda x, weight, *others, wants=(True, True), **attrs: 2 * (1 + sum(wants)) * x.size * weight.shape[0],
)
linear_cross_entropy_op = Op(
    "linear_cross_entropy",
    inputs=("x", "weight", "labels"),
    outputs=("total", "picked", "counted", "largest"),
    constant_outputs=("counted", "largest"),
    infer=_infer,
    cuda=launch.forward,
    cpu=launch.forward,
    rule=_rule,
    saves=("x", "weight", "labels", "largest"),
    backward=_backward,
    grad=grad_op,
    integer_inputs=("labels",),
    flops=lambda x, weight, labels, **attrs: 2 * x.size * weight.shape[0],
)


def linear_cross_entropy(x: Any, weight: Any, labels: Any, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """``cross_entropy(x @ weight.T, labels)`` for x [..., width] and weight [vocabulary, width], in far less memory.

    The logits are made a chunk of words at a time, and again in backward: four products in place of three.
    """
    check_given(x=x, weight=weight, labels=labels)
    check_reduction(reduction)
    x, weight, labels = as_tensors(x, weight, labels)
    check_shape("weight", weight, "vocabulary", "width")
    sizes = weight.spec.mesh.shape
    shards = tuple(sizes[dim] for dim in weight.spec.splits[0] if sizes[dim] > 1)
    tokens = math.prod(x.spec.region(0)[1][:-1])
    words = min(MAX_CHUNK_LOGITS // max(tokens, 1), weight.spec.region(0)[1][0] // MIN_CHUNKS)
    attrs = {"words": max(words - words % MIN_CHUNK_WORDS, MIN_CHUNK_WORDS), "shards": shards}
    total, picked, counted, largest = linear_cross_entropy_op(x, weight, labels, ignore_index=ignore_index, **attrs)
    with no_grad():
        below = largest - largest.max(0)
    picked = (picked + counted * below).sum(0)
    return reduced_loss((total * exp(below)).sum(0), picked, counted, reduction, labels, ignore_index)

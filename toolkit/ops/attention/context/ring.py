"""Ring attention (Liu et al., 2023): queries stay, keys and values go round, and each step's result is merged in.

The steps are off the tape. The op that rounds their result stands for them all, and saves only what a rank owns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from toolkit.comm import buckets
from toolkit.core.call import Call
from toolkit.core.op import TensorType, launchers
from toolkit.core.reshard import follow, move
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.ops.attention.context import routes
from toolkit.ops.attention.context.active import mesh_with
from toolkit.ops.attention.context.heads import repeated_for
from toolkit.ops.attention.context.layout import Ring, steps
from toolkit.ops.attention.context.placement import head_counts, other_axes, placed, without_heads
from toolkit.ops.attention.context.steps import OPERANDS, RingOp, ring_rule, step_grad_op, step_op
from toolkit.ops.memory.op import accumulate, zeros_like
from toolkit.sharding import Shard

NAME = "ring_attention"


def attend_on_ring(
    axis: str,
    is_zigzag: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    *segments: Tensor | None,
    causal_offset: int | None,
    window: int | None = None,
    return_lse: bool = False,
    **attrs: Any,
) -> Any:
    mesh = mesh_with(axis, q, k, v)
    assert mesh is not None
    dim = mesh.dim(axis)
    ring = Ring(q.shape[1], mesh.shape[dim], causal_offset is not None, window, is_zigzag)
    if mask is not None:
        raise ValueError("mask: ring attention takes none; use causal, window or segment_ids, or else Ulysses")
    if is_zigzag and ring.is_padded:
        raise ValueError(f"is_zigzag: got {ring.length} tokens, wanted a multiple of 2 * {ring.devices} devices")
    ring = ring._replace(is_zigzag=is_zigzag or (ring.is_causal and not ring.has_short_window))
    is_relaid = ring.is_padded or ring.is_zigzag != is_zigzag

    def laid(x: Tensor, placements: Sequence[Any]) -> Tensor:
        x = placed(x, mesh, [*placements[:dim], Shard(1), *placements[dim + 1 :]], NAME, "the ring splits the length")
        reason = "the zigzag gives every rank the same causal work"
        return follow(x, routes.into_layout(ring, x.spec, dim), NAME, reason) if is_relaid else x

    def unlaid(x: Tensor, length_axis: int) -> Tensor:
        reason = "the tokens return from the zigzag to their order"
        return follow(x, routes.out_of_layout(ring, x.spec, dim, length_axis), NAME, reason) if is_relaid else x

    others = other_axes(mesh, axis, (q, k, v))
    if k.shape[2] == 1 != q.shape[2]:  # every device needs the one shared head
        k, v = (laid(each, without_heads(others)) for each in (k, v))
    else:
        k, v = (laid(repeated_for(each, q.shape[2], head_counts(mesh, others)), others) for each in (k, v))
    q = laid(q, others)
    reason = "every rank reads the segments of all the keys"
    ids = [None if each is None else placed(each, mesh, without_heads(others), NAME, reason) for each in segments]

    attrs |= {"ring": ring, "ids_in_layout": is_zigzag}
    merged = None, None
    with no_grad():
        for step, visiting in _visits(ring, dim, (k, v), steps(ring)):
            merged = step_op(q, *visiting, key, *ids, *merged, step=step, **attrs)
    out, lse = finish_op(q, k, v, key, *ids, *merged, axis=axis, return_lse=return_lse, **attrs)
    return (unlaid(out, 1), unlaid(lse, 2)) if return_lse else unlaid(out, 1)


def _sent(ring: Ring, dim: int, tensors: Sequence[Tensor], start: int, end: int, reason: str) -> list[Tensor]:
    """They travel beside the kernels that follow, until they are first read."""
    with buckets.together():
        return [follow(each, routes.hop(ring, each.spec, dim, start, end), NAME, reason) for each in tensors]


def _visits(ring: Ring, dim: int, own: Sequence[Tensor], order: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """Each step with its keys and values, while those of the next are on their way."""

    def fetch(step: int, held: Sequence[Tensor], held_at: int) -> Sequence[Tensor]:
        source, start = (own, 0) if ring.has_short_window else (held, held_at)
        return _sent(ring, dim, source, start, step, "keys and values go round the ring") if step else own

    visiting = fetch(order[0], own, 0)
    for step, following in zip(order, [*order[1:], 0], strict=True):
        arriving = fetch(following, visiting, step)
        yield step, visiting
        visiting = arriving


def _backward(call: Call, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    """The steps in reverse, so that the keys' gradients end at their owner with no extra hop."""
    attrs = {name: value for name, value in call.attrs.items() if name not in ("axis", "return_lse")}
    q, k, v, *constants = (call.saved(name) for name in OPERANDS)
    ring, dim, reason = attrs["ring"], q.spec.mesh.dim(call.attrs["axis"]), "a gradient lies like its output"
    out_grad = zeros_like(call.out) if out_grad is None else move(out_grad, call.spec("out"), NAME, reason)
    lse_grad = None if lse_grad is None else move(lse_grad, call.spec("lse"), NAME, reason)

    q_grad: Tensor | None = None
    arriving: list[list[Tensor]] = []
    at_home: list[list[Tensor]] = []
    for step, visiting in _visits(ring, dim, (k, v), steps(ring)[::-1]):
        results = call.out, call.stats, out_grad, lse_grad
        q_term, *grads = step_grad_op(q, *visiting, *constants, *results, step=step, **attrs)
        if q_grad is not None:
            accumulate(q_term, q_grad)
        q_grad = q_term
        for earlier in arriving if step else [*arriving, *at_home]:
            for grad, term in zip(grads, earlier, strict=True):
                accumulate(grad, term)
        if step and ring.has_short_window:
            at_home.append(_sent(ring, dim, grads, step, 0, "the keys' gradients return to their owner"))
        elif step:
            arriving = [_sent(ring, dim, grads, step, step - 1, "the keys' gradients go round with them")]
    return q_grad, *grads, *[None] * (len(constants) + 2)


def _infer_finish(q: TensorType, *others: Any, return_lse: bool, **attrs: Any) -> list[TensorType | None]:
    merged, stats = others[-2:]
    return [TensorType(merged.shape, q.dtype), TensorType(stats.shape[:3], stats.dtype) if return_lse else None]


finish_op = RingOp(
    "ring_finish",
    inputs=(*OPERANDS, "merged", "stats"),
    outputs=("out", "lse"),
    infer=_infer_finish,
    rule=ring_rule("bth1,bht1->bth1,bht"),
    saves=(*OPERANDS, "out", "stats"),
    backward=_backward,
    **launchers(__package__, "finish"),
)

"""`context_parallel`, and the two functions that are `attention` inside it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from toolkit.core.arguments import check_given, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.recording import recorder
from toolkit.core.tape import setting
from toolkit.ops.attention.context.active import Scope, mesh_with, open_scope
from toolkit.ops.attention.context.layout import zigzag_order
from toolkit.ops.attention.context.ring import attend_on_ring
from toolkit.ops.attention.context.ulysses import attend_by_heads
from toolkit.ops.attention.op import attend

__all__ = ["context_parallel", "ring_attention", "ulysses_attention", "zigzag_order"]


@contextlib.contextmanager
def context_parallel(axis: str, method: str = "ring", is_zigzag: bool = False) -> Iterator[None]:
    """In this block, attention on a mesh with that axis is `ring_attention`, or with "ulysses" `ulysses_attention`.

    Decoding, and any call with more or fewer keys than queries, stays plain. With `is_zigzag`, q, k, v and the segment
    ids are already in `zigzag_order`, and so is the result: the ring then sends keys and values and nothing else.
    """
    if not isinstance(axis, str):
        raise TypeError(f"axis: got {axis!r}, wanted the name of a mesh axis")
    if method not in ("ring", "ulysses"):
        raise ValueError(f"method: got {method!r}, wanted 'ring' or 'ulysses'")
    if is_zigzag and method != "ring":
        raise ValueError("is_zigzag: got True, but Ulysses wants the tokens in their usual order")
    is_zigzag = bool(is_zigzag)
    on_ring, by_heads = functools.partial(attend_on_ring, axis, is_zigzag), functools.partial(attend_by_heads, axis)
    description = repr((axis, method, is_zigzag))
    with setting(
        open_scope, Scope(axis, is_zigzag, on_ring if method == "ring" else by_heads, description, recorder.get())
    ):
        yield


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    axis: str,
    causal: bool | str = False,
    dropout_rate: float = 0.0,
    *,
    scale: float | None = None,
    window: int | None = None,
    segment_ids: Any = None,
    return_lse: bool = False,
) -> Any:
    """`attention` with the length split over the mesh axis `axis`, round which the keys and values are passed.

    Tokens are in their usual order. A causal call moves them to the zigzag layout and back, to even out the work.
    """
    return _attend("ring", axis, q, k, v, causal, dropout_rate, scale, window, segment_ids, return_lse)


def ulysses_attention(
    q: Any,
    k: Any,
    v: Any,
    axis: str,
    causal: bool | str = False,
    dropout_rate: float = 0.0,
    *,
    scale: float | None = None,
    window: int | None = None,
    segment_ids: Any = None,
    return_lse: bool = False,
) -> Any:
    """`attention` with the length split over the mesh axis `axis`, which splits the heads while it runs."""
    return _attend("ulysses", axis, q, k, v, causal, dropout_rate, scale, window, segment_ids, return_lse)


def _attend(method: str, axis: str, q: Any, k: Any, v: Any, *options: Any) -> Any:
    check_given(q=q, k=k, v=v)
    q, k, v = as_tensors(q, k, v)
    check_shape("q", q, "batch", "length", "heads", "size")
    check_shape("k", k, *q.shape[:2], "kv_heads", "size")
    with context_parallel(axis, method):
        if mesh_with(axis, q, k, v) is None:
            meshes = ", ".join(
                f"{name} on {each.mesh or 'no mesh'}" for name, each in zip("qkv", (q, k, v), strict=True)
            )
            raise ValueError(f"axis: got {axis!r} with {meshes}; wanted one mesh that has that axis")
        return attend(q, k, v, None, *options)

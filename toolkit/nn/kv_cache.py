"""`KVCache`: the keys and values of the tokens so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from toolkit.core.arguments import check_dtype, check_integer, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.tape import is_recorded
from toolkit.core.tensor import Tensor
from toolkit.dtypes import float32, int64
from toolkit.nn.initial import check_sizes
from toolkit.ops.attention.cache.op import cache_write_op
from toolkit.ops.attention.op import attend
from toolkit.ops.memory.constants import arange, zeros
from toolkit.sharding import Mesh, Shard
from toolkit.sharding.placements import Placement


class KVCache:
    """Room for `capacity` tokens in each of `layers`, as `keys` and `values` [batch, capacity, kv_heads, size].

    No shape changes as it fills, and its `length` is a tensor. So one trace, and one graph, serve every decoding step.
    In a step, each layer calls `attend`, and then the model calls `advance`. On a `mesh`, the `placements` may split
    the batch and the heads.
    """

    _untraced = ()  # tells `to_static` that a trace may depend on any attribute

    def __init__(
        self,
        layers: int,
        batch: int,
        capacity: int,
        kv_heads: int,
        size: int,
        value_size: int | None = None,
        dtype: Any = None,
        device: str | None = None,
        mesh: Mesh | None = None,
        placements: Sequence[Placement] | None = None,
    ) -> None:
        value_size = size if value_size is None else value_size
        check_sizes(layers=layers, batch=batch, capacity=capacity, kv_heads=kv_heads, size=size, value_size=value_size)
        where: Any = {"device": device, "mesh": mesh, "placements": placements}
        self.keys, self.values = (
            [zeros(batch, capacity, kv_heads, each, dtype=dtype or float32, **where) for _ in range(layers)]
            for each in (size, value_size)
        )
        if self.keys[0].spec.partial or {Shard(1), Shard(3)} & set(self.keys[0].placements):
            raise ValueError(f"placements: got {placements}, wanted splits of the batch (0) and the heads (2) alone")
        self.length = zeros((), dtype=int64, device=device)

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[1]

    def positions(self, count: int) -> Tensor:
        """Those of the next `count` tokens, as `tk.ops.rope` takes them."""
        return self.length.reshape(1) if count == 1 else arange(count, device=self.length.device) + self.length

    def attend(
        self, layer: int, q: Any, k: Any, v: Any, *, scale: float | None = None, window: int | None = None
    ) -> Tensor:
        """Store the new tokens' k and v, and give their causal attention over all the tokens so far."""
        check_integer("layer", layer, 0, len(self.keys) - 1)
        _, q, k, v = as_tensors(self.length, q, k, v)
        if is_recorded([k, v]):
            raise RuntimeError("KVCache: it takes no gradients; decode under tk.no_grad()")
        for name, held, new in ("k", self.keys[layer], k), ("v", self.values[layer], v):
            check_shape(f"KVCache: {name}", new, held.shape[0], "length", *held.shape[2:])
            check_dtype(f"KVCache: {name}", new, held.dtype)
            if held.mesh is None and new.mesh is not None:
                raise ValueError(f"KVCache: got keys on {new.mesh}, but it is on one device; make it with that mesh")
            cache_write_op(held, new, self.length)
        return attend(
            q, self.keys[layer], self.values[layer], causal=True, scale=scale, window=window, start=self.length
        )

    def advance(self, count: int) -> None:
        """End a step of `count` tokens."""
        self.length += check_integer("count", count, 0, self.capacity)

    def reset(self) -> None:
        """Start again, in the same memory."""
        self.length.copy_(0)

"""The simple layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from toolkit import ops
from toolkit.core.arguments import check_integer, check_number
from toolkit.core.tensor import Tensor
from toolkit.nn.initial import Initializer, check_sizes
from toolkit.nn.module import Module, on_device_of


class Linear(Module):
    """``x @ weight.T + bias``, with `weight` [out_features, in_features]."""

    _weight_axes = (0, 1)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: Any = None,
        device: str | None = None,
        std: float | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        make = Initializer(dtype, device)
        self.weight = make.matrix(out_features, in_features, std=std, default_std=(3 * in_features) ** -0.5)
        self.bias = make.constant(out_features) if bias else None

    def forward(self, x: Any) -> Tensor:
        x = on_device_of(self.weight, x)
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"x: got shape {x.shape}, wanted a last axis of in_features = {self.weight.shape[1]}")
        return ops.matmul(x, self._used("weight"), self._used("bias"), transpose_b=True)


class LayerNorm(Module):
    """Normalises the last axes, whose sizes are `normalized_shape`. `weight` and `bias` are flat."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, dtype: Any = None, device: str | None = None
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(check_integer("normalized_shape", size, least=1) for size in sizes)
        self.eps = check_number("eps", eps, least=0)
        make = Initializer(dtype, device)
        self.weight = make.constant(math.prod(sizes), value=1)
        self.bias = make.constant(math.prod(sizes))

    def forward(self, x: Any) -> Tensor:
        x, first_axis = on_device_of(self.weight, x), -len(self.normalized_shape)
        if x.shape[first_axis:] != self.normalized_shape:
            raise ValueError(f"x: got shape {x.shape}, wanted one that ends in {self.normalized_shape}")
        return ops.layer_norm(x, self._used("weight"), self._used("bias"), self.eps, first_axis)


class RMSNorm(Module):
    """Divides by the root mean square along the last axis, and multiplies by `weight`."""

    def __init__(self, normalized_shape: int, eps: float = 1e-6, dtype: Any = None, device: str | None = None) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if len(sizes) != 1:
            raise ValueError(f"normalized_shape: got {normalized_shape}, wanted the size of the last axis alone")
        check_sizes(normalized_shape=sizes[0])
        self.eps = check_number("eps", eps, least=0)
        self.weight = Initializer(dtype, device).constant(sizes[0], value=1)

    def forward(self, x: Any, residual: Any = None) -> Any:
        """With a `residual`, the pair of `tk.ops.add_rms_norm`."""
        x = on_device_of(self.weight, x)
        if x.shape[-1:] != self.weight.shape:
            raise ValueError(f"x: got shape {x.shape}, wanted one that ends in {self.weight.shape}")
        if residual is None:
            return ops.rms_norm(x, self._used("weight"), self.eps)
        return ops.add_rms_norm(x, residual, self._used("weight"), self.eps)


class Embedding(Module):
    """Looks up rows of `weight`. With `sparse`, its gradient is a `SelectedRows`."""

    _weight_axes = (1, 0)

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        sparse: bool = False,
        dtype: Any = None,
        device: str | None = None,
        std: float = 1.0,
    ) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if padding_idx is not None:
            check_integer("padding_idx", padding_idx, -num_embeddings, num_embeddings - 1)
        self.padding_idx, self.sparse = padding_idx, sparse
        self.weight = Initializer(dtype, device).normal(num_embeddings, embedding_dim, std=std)

    def forward(self, ids: Any) -> Tensor:
        return ops.embedding(ids, self._used("weight"), self.padding_idx, self.sparse)


class Dropout(Module):
    """Zeroes elements with probability `p` in training, and does nothing in evaluation."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_number("p", p, 0, 1)

    def forward(self, x: Any) -> Tensor:
        return ops.dropout(x, self.p, self.training)

"""The arguments of an attention block, checked, and with heads as an axis of their own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_number, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.random import draw_key
from toolkit.core.reshard import move
from toolkit.core.tensor import Tensor
from toolkit.dtypes import compute_dtype
from toolkit.ops.attention.op import broadcastable_mask, causal_offset
from toolkit.ops.attention.shapes import LARGEST_HEAD_SIZE, check_mask
from toolkit.ops.dropout.op import upscale
from toolkit.sharding import Replicate, Shard
from toolkit.sharding.spec import replicated

WEIGHTS = ("qkv_weight", "qkv_bias", "out_linear_weight", "out_linear_bias")
NORM_PARAMETERS = ("ln_scale", "ln_bias", "ln_scale_2", "ln_bias_2")
TENSORS = ("x", *WEIGHTS, *NORM_PARAMETERS, "src_mask", "cache_kv")
IMPLEMENTATIONS = ("upscale_in_train", "downgrade_in_infer", "downscale_in_infer")


@dataclass(frozen=True)
class Dropout:
    rate: float
    drops: bool
    keep_scale: float
    fixed_seed: int | None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any], prefix: str) -> Dropout:
        rate = float(check_number(f"{prefix}_rate", arguments[f"{prefix}_rate"], 0, 1))
        seed = check_integer(f"{prefix}_seed", arguments[f"{prefix}_seed"], -(2**63), 2**63 - 1)
        implementation, is_test = arguments[f"{prefix}_implementation"], arguments["is_test"]
        if implementation not in IMPLEMENTATIONS:
            raise ValueError(f"{prefix}_implementation: got {implementation!r}, wanted one of {IMPLEMENTATIONS}")
        in_training, in_test = (upscale(rate), 1.0) if implementation == "upscale_in_train" else (1.0, 1 - rate)
        fixed_seed = seed if arguments[f"{prefix}_fix_seed"] else None
        return cls(rate, rate > 0 and not is_test, in_test if is_test else in_training, fixed_seed)

    def draw_key(self, device: str) -> Tensor | None:
        return draw_key(device, self.fixed_seed) if self.drops else None


class Block:
    """`given` has the tensors as they came. The attributes have them as the computation wants them:

    qkv_weight [3, heads, size, width], or [width, 3, heads, size] if `width_first`; qkv_bias [3, heads, size];
    out_weight [heads, size, width]; and the scale, bias and epsilon of the one layer norm that runs.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        check_given(**{name: arguments[name] for name in ("x", "qkv_weight", "out_linear_weight")})
        self.given = given = dict(zip(TENSORS, as_tensors(*(arguments[name] for name in TENSORS)), strict=True))
        self.x, self.out_bias, self.cache = given["x"], given["out_linear_bias"], given["cache_kv"]
        self.width_first, self.pre_norm = bool(arguments["transpose_qkv_wb"]), bool(arguments["pre_layer_norm"])
        self.add_residual = bool(arguments["add_residual"])
        self.attention_dropout = Dropout.from_arguments(arguments, "attn_dropout")
        self.out_dropout = Dropout.from_arguments(arguments, "dropout")
        if not (self.add_residual or self.pre_norm):
            raise ValueError("add_residual: got False, wanted True unless pre_layer_norm is set")

        self.norm_names = NORM_PARAMETERS[:2] if self.pre_norm else NORM_PARAMETERS[2:]
        self.norm_scale, self.norm_bias = (given[name] for name in self.norm_names)
        epsilon_name = "epsilon" if self.pre_norm else "ln_epsilon"
        self.epsilon = check_number(epsilon_name, arguments[epsilon_name], 0)

        self._check_tensors(arguments["num_heads"])
        batch, length, width = self.x.shape
        self.keys = length + (0 if self.cache is None else self.cache.shape[3])
        # New tokens come after the cached ones, so causality always aligns with the last key.
        is_causal = causal_offset(arguments["causal"], 0, 0) is not None
        self.causal_offset = self.keys - length if is_causal else None
        self.mask = broadcastable_mask(given["src_mask"], self.x.dtype, "src_mask")
        check_mask("src_mask", self.mask, (batch, self.heads, length, self.keys))

        self._ring_id, parts = arguments["ring_id"], (3, self.heads, self.size)
        weight_shape, head_axis = ((width, *parts), 2) if self.width_first else ((*parts, width), 1)
        self.qkv_weight = self.on_ring(given["qkv_weight"].reshape(weight_shape), Shard(head_axis))
        bias = given["qkv_bias"]
        self.qkv_bias = None if bias is None else self.on_ring(bias.reshape(parts), Shard(1))
        self.out_weight = self.on_ring(given["out_linear_weight"].reshape(self.heads, self.size, width), Shard(0))

    def _check_tensors(self, num_heads: Any) -> None:
        x, given = self.x, self.given
        check_dtype("x", x)
        check_shape("x", x, "batch", "length", "width")
        batch, _, width = x.shape
        self.heads, self.size = heads, size = _heads_and_size(given["qkv_weight"], width, self.width_first, num_heads)
        if not (heads and 1 <= size <= LARGEST_HEAD_SIZE):
            wanted = f"at least one, of size 1 to {LARGEST_HEAD_SIZE}"
            raise ValueError(f"qkv_weight: got {heads} heads of size {size}, wanted {wanted}")
        self.qkv_axes = given["qkv_weight"].shape[1:] if self.width_first else (3, heads, size)
        out_rows = (heads, size) if given["out_linear_weight"].ndim == 3 else (heads * size,)
        check_shape("qkv_bias", given["qkv_bias"], *self.qkv_axes)
        check_shape("out_linear_weight", given["out_linear_weight"], *out_rows, width)
        check_shape("out_linear_bias", self.out_bias, width)
        check_shape("cache_kv", self.cache, 2, batch, heads, "cached length", size)
        for name in (*WEIGHTS, "cache_kv"):
            check_dtype(name, given[name], x.dtype)
        for name in self.norm_names:
            check_shape(name, given[name], width)
            check_dtype(name, given[name], (x.dtype, compute_dtype(x.dtype)))
        for name, value in given.items():
            if value is not None and value.device != x.device:
                raise ValueError(f"{name}: got a tensor on {value.device}, wanted one on {x.device} like x")

    def on_ring(self, value: Tensor, placement: Shard | Replicate) -> Tensor:
        """`value` with this placement on the mesh axis that `ring_id` names, if it names one."""
        if not isinstance(self._ring_id, str) and check_integer("ring_id", self._ring_id, -1) == -1:
            return value
        meshes = [each.mesh for each in (value, *self.given.values()) if each is not None and each.mesh is not None]
        if not meshes:
            raise ValueError(f"ring_id: got {self._ring_id!r}, but no input is on a mesh; wanted -1")
        mesh = meshes[0]
        if self._ring_id not in (*mesh.axis_names, *range(mesh.ndim)):
            raise ValueError(f"ring_id: got {self._ring_id!r}, wanted -1, or the name or position of an axis of {mesh}")
        spec = replicated(value.shape, mesh) if value.mesh is None else value.spec
        return move(
            value, spec.placed(mesh.dim(self._ring_id), placement), "fused_attention", "ring_id splits the heads"
        )

    def query_scale(self) -> np.ndarray:
        """Multiplies the q of [3, batch, heads, length, size] by 1 / sqrt(size), and leaves k and v."""
        return np.array([self.size**-0.5, 1, 1], self.x.dtype).reshape(3, 1, 1, 1, 1)


def _heads_and_size(weight: Tensor, width: int, width_first: bool, num_heads: Any) -> tuple[int, int]:
    if not width_first:
        check_shape("qkv_weight", weight, 3, "heads", "size", width)
        return weight.shape[1], weight.shape[2]
    if weight.ndim == 4:
        check_shape("qkv_weight", weight, width, 3, "heads", "size")
        return weight.shape[2], weight.shape[3]
    check_shape("qkv_weight", weight, width, "3 * heads * size")
    heads = check_integer("num_heads", num_heads, 1)
    if weight.shape[1] % (3 * heads):
        raise ValueError(f"qkv_weight: got {weight.shape[1]} columns, wanted a multiple of 3 * num_heads = {3 * heads}")
    return heads, weight.shape[1] // (3 * heads)

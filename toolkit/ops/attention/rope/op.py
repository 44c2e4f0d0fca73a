from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Mapping
from typing import Any

from toolkit.core.arguments import check_dtype, check_given, check_number, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors, tensor
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.tensor import Tensor
from toolkit.dtypes import INDICES, int64
from toolkit.ops.attention.rope.frequencies import checked_scaling, gain, radians_per_position
from toolkit.ops.attention.rope.phases import as_phases
from toolkit.sharding import einsum_rule


def _check_heads(x: Any) -> None:
    check_given(x=x)
    check_dtype("x", x)
    check_shape("x", x, "batch", "length", "heads", "size")
    if x.shape[3] % 2:
        raise ValueError(f"x: got head size {x.shape[3]}, wanted an even one")


def _infer(x: TensorType, positions: TensorType | None, frequencies: TensorType, **attrs: Any) -> TensorType:
    _check_heads(x)
    check_dtype("positions", positions, INDICES)
    if positions is not None and positions.shape not in (x.shape[:2], (1, x.shape[1])):
        raise ValueError(f"positions: got shape {positions.shape}, wanted [length] or [batch, length] = {x.shape[:2]}")
    check_given(frequencies=frequencies)
    check_dtype("frequencies", frequencies, int64)
    check_shape("frequencies", frequencies, x.shape[3] // 2)
    return x


def _backward(call: Call, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a rotation turns back."""
    attrs = {**call.attrs, "inverse": not call.attrs.get("inverse", False)}
    return rope_op(grad, call.positions, call.frequencies, **attrs), None, None


rope_op: Op = Op(
    "rope",
    inputs=("x", "positions", "frequencies"),
    infer=_infer,
    rule=einsum_rule("blh1,bl,1->blh1", linear=(0,)),
    saves=("positions", "frequencies"),
    backward=_backward,
    flops=lambda x, *others, **attrs: 3 * x.size,
    integer_inputs=("positions", "frequencies"),
    **launchers(__name__, "rotate"),
)


@functools.lru_cache(maxsize=64)
def _frequencies(size: int, theta: float, scaling: tuple[Any, ...], device: str) -> Tensor:
    """Made outside any trace, so that every trace and graph can share it."""
    phases = as_phases(radians_per_position(size, theta, dict(scaling)))
    return contextvars.Context().run(tensor, phases, device=device)


def rope(
    x: Any,
    positions: Any = None,
    theta: float = 10000.0,
    interleaved: bool = False,
    *,
    scaling: Mapping[str, Any] | None = None,
) -> Tensor:
    """Turn pair i of each head of x [batch, length, heads, size] by the angle position * theta ** (-2 * i / size).

    A pair is elements i and i + size / 2, as in Llama; or if `interleaved`, 2 * i and 2 * i + 1.
    `positions` is integers, [length] or [batch, length]; by default 0, 1, 2 and so on.
    `scaling` is a config.json's `rope_scaling`, whose "rope_type" is "linear", "llama3" or "yarn".
    """
    x, positions = as_tensors(x, positions)
    _check_heads(x)
    if not 1 < check_number("theta", theta) < math.inf:
        raise ValueError(f"theta: got {theta}, wanted a finite number above 1")
    settings = checked_scaling(scaling)
    frequencies = _frequencies(x.shape[3], float(theta), tuple(settings.items()), x.device)
    if positions is not None and positions.ndim == 1:
        positions = positions.reshape(1, len(positions))
    return rope_op(x, positions, frequencies, interleaved=bool(interleaved), gain=gain(settings))

"""The feed-forward layer of a transformer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from toolkit import ops
from toolkit.core.tensor import Tensor
from toolkit.nn.layers import Linear
from toolkit.nn.module import Module

ACTIVATIONS = ("gelu", "swiglu")


def check_activation(activation: str) -> str:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation: got {activation!r}, wanted {' or '.join(map(repr, ACTIVATIONS))}")
    return activation


def two_layers(
    x: Tensor, gate: Callable[..., Tensor] | None, up: Callable[..., Tensor], down: Callable[..., Tensor]
) -> Tensor:
    """SwiGLU if there is a `gate`, and otherwise GELU in its tanh form."""
    return down(ops.gelu(up(x), "tanh") if gate is None else ops.swiglu(gate(x), up(x)))


class MLP(Module):
    """``down(gelu(up(x)))``, or with the activation "swiglu", ``down(silu(gate(x)) * up(x))``."""

    # Hidden units are split, so that the pair of products needs one reduction.
    _tensor_axes = (("gate.weight", 0), ("gate.bias", 0), ("up.weight", 0), ("up.bias", 0), ("down.weight", 1))

    def __init__(
        self,
        width: int,
        hidden: int,
        activation: str = "gelu",
        bias: bool = True,
        dtype: Any = None,
        device: str | None = None,
        std: float | None = None,
    ) -> None:
        is_gated = check_activation(activation) == "swiglu"
        self.gate = Linear(width, hidden, bias, dtype, device, std) if is_gated else None
        self.up = Linear(width, hidden, bias, dtype, device, std)
        self.down = Linear(hidden, width, bias, dtype, device, std)

    def forward(self, x: Any) -> Tensor:
        return self._placed("output", two_layers(self._placed("input", x), self.gate, self.up, self.down))

"""The feed-forward layer of a transformer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from toolkit import ops
from toolkit.core.tensor import Tensor
from toolkit.nn.layers import Linear
from toolkit.nn.module import Module, runs_plainly
from toolkit.ops.matmul.feed_forward import activate, project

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
        up, down = self.up, self.down
        if not isinstance(x, Tensor) or not self._can_fuse(placed := self._placed_for_up(x)):
            return two_layers(x, self.gate, up, down)
        gate = None if self.gate is None else self.gate(x)
        hidden = activate(placed, up._used("weight"), up._used("bias"), gate)
        return down._placed("output", project(hidden, down._used("weight"), down._used("bias")))

    def _placed_for_up(self, x: Tensor) -> Tensor:
        return self.up._placed("input", x) if runs_plainly(self.up, Linear, "input") else x

    def _can_fuse(self, x: Tensor) -> bool:
        """Whether the activation may happen in the products. Not if they would give it partial sums."""
        ends = [(self.up, "input"), (self.down, "output"), (self.gate or self.up, "input")]
        if not all(runs_plainly(layer, Linear, point) for layer, point in ends):
            return False
        if x.shape[-1:] != self.up.weight.shape[1:]:
            return False  # the layer says what is wrong
        return not (x.spec.splits[-1] or self.up._splits("weight", 1) or self.down._splits("weight", 0))

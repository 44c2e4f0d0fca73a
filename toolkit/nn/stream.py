"""A transformer's residual stream. Each sum waits for the next norm, whose kernel then does it on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from toolkit import ops
from toolkit.core.random import draw_key
from toolkit.core.tensor import Tensor
from toolkit.nn.layers import LayerNorm, RMSNorm
from toolkit.nn.module import runs_plainly
from toolkit.ops.dropout.op import upscale
from toolkit.ops.norm.add_norm.op import add_layer_norm_op
from toolkit.ops.norm.residual.op import bias_dropout_residual_op
from toolkit.ops.norm.rms_norm.op import rms_norm_op
from toolkit.ops.random.keys import keys_drawn_ahead
from toolkit.program.recompute import recompute


class Stream(NamedTuple):
    """``residual + dropout(update, rate)``, not yet computed."""

    update: Any
    residual: Tensor | None = None
    rate: float = 0.0

    def total(self) -> Any:
        if self.rate and self.residual is not None and self._fits_one_kernel():  # rounded once, as in `normalised`
            key, attrs = self._dropping()
            return bias_dropout_residual_op(self.update, None, self.residual, key, None, None, **attrs)[0]
        update = ops.dropout(self.update, self.rate) if self.rate else self.update
        return update if self.residual is None else self.residual + update

    def normalised(self, norm: Any) -> tuple[Tensor, Tensor]:
        """The norm of the total, and the total. A hook expects a norm's plain input, so one that has any gets it."""
        if self._fits_one_kernel() and self.update.shape[-1:] == getattr(getattr(norm, "weight", None), "shape", None):
            if runs_plainly(norm, LayerNorm) and len(norm.normalized_shape) == 1:
                key, attrs = self._dropping()
                parameters = norm._used("weight"), norm._used("bias")
                with norm._running():
                    fused = add_layer_norm_op(self.update, self.residual, key, *parameters, epsilon=norm.eps, **attrs)
                return fused[:2]
            if runs_plainly(norm, RMSNorm):
                update, residual, _ = Stream(self.total()) if self.rate else self
                pair = (update, None) if residual is None else (residual, update)  # the stream's placement wins
                with norm._running():
                    return rms_norm_op(pair[0], norm._used("weight"), pair[1], epsilon=norm.eps, in_stream=True)
        total = self.total()
        return norm(total), total

    def _fits_one_kernel(self) -> bool:
        """A hook may have replaced an update with anything that can be added."""
        update, residual = self.update, self.update if self.residual is None else self.residual
        return isinstance(update, Tensor) and (update.shape, update.dtype) == (residual.shape, residual.dtype)

    def _dropping(self) -> tuple[Tensor | None, dict[str, float]]:
        if not self.rate:
            return None, {}
        return draw_key(self.update.device), {"rate": float(self.rate), "keep_scale": upscale(self.rate)}


def through_blocks(stream: Stream, blocks: Sequence[Any], kind: Any, recomputes: bool, norm: Any, *args: Any) -> Any:
    """The stream after the blocks and a last `norm`, if there is one.

    A plain block of that `kind` hands on its last sum undone. The bits are the same either way.
    """
    ours: list[Any] = [block for block in blocks if type(block) is kind]
    draws = bool(stream.rate) + sum(block._count_dropouts() for block in ours)
    with keys_drawn_ahead(stream.update.device, draws):
        for block in blocks:
            if recomputes or not runs_plainly(block, kind):
                stream = Stream((recompute(block) if recomputes else block)(stream.total(), *args))
            else:
                with block._running():
                    stream = block._extend(stream, *args)
        return stream.total() if norm is None else stream.normalised(norm)[0]

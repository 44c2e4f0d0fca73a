"""A device has launchers for `varlen_attention`. The other attention ops are cases of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from toolkit.core.context import Context
from toolkit.core.op import Launcher

NO_LENGTHS = (None, None, None)


def narrower_launchers(
    varlen_forward: Launcher, varlen_backward: Launcher, gradient_view: Callable[[Any], Any]
) -> tuple[Launcher, ...]:
    """Forward and backward for `attention`, then for `packed_attention`, whose one array stands for q, k and v."""

    def forward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
        varlen_forward(ctx, *arrays[:5], *NO_LENGTHS, *arrays[5:], None, **attrs)

    def backward(ctx: Context, *arrays: Any, **attrs: Any) -> None:
        varlen_backward(ctx, *arrays[:5], *NO_LENGTHS, *arrays[5:8], None, *arrays[8:], **attrs)

    def packed_forward(ctx: Context, qkv: Any, *others: Any, **attrs: Any) -> None:
        forward(ctx, qkv, qkv, qkv, *others, **attrs)

    def packed_backward(ctx: Context, qkv: Any, *others: Any, **attrs: Any) -> None:
        backward(ctx, qkv, qkv, qkv, *others[:-1], *[gradient_view(others[-1])] * 3, **attrs)

    return forward, backward, packed_forward, packed_backward

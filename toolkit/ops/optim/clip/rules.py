"""Shards add up their own squares. Scaling is linear, so the gradient stays as it is placed."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.spec import replicated

sum_of_squares = einsum_rule("...->")


def clip(grad: Spec, norm: Spec, **attrs: Any) -> tuple[list[Spec], list[Spec]]:
    return [grad, replicated(norm.shape, grad.mesh)], []

"""The CUDA launchers of attention. Their signatures are those of `varlen_forward` and `varlen_backward` in `cuda.py`.

Every forward variant writes the same `stats`, so the two passes are chosen apart.
"""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.core.variants import Variant, Variants
from toolkit.ops.attention import cuda
from toolkit.ops.attention.launch import narrower_launchers
from toolkit.ops.matmul.variants import dtype_name

SHORT = 512


def _compiled_size(q: Any, v: Any) -> int:
    return max(64, 1 << (max(q.shape[-1], v.shape[-1]) - 1).bit_length())


def _kind(ctx: Context, q: Any, k: Any, v: Any, *others: Any, causal_offset: int | None = None, **attrs: Any) -> str:
    length = "decoding" if q.shape[1] == 1 else "short" if q.shape[1] <= SHORT else "long"
    return f"{dtype_name(q.dtype)} size {_compiled_size(q, v)} {'full' if causal_offset is None else 'causal'} {length}"


varlen_forward = Variants(
    "attention",
    [
        Variant("portable", cuda.varlen_forward),
        # Hopper: Variant("sm90", "module:varlen_forward", "module:supports", can_hang=True, runs_on=has_wgmma)
    ],
    _kind,
    samples="toolkit.ops.attention.samples:forward_samples",
)
varlen_backward = Variants(
    "attention_grad",
    [
        Variant("portable", cuda.varlen_backward),
        # Hopper: likewise
    ],
    _kind,
    samples="toolkit.ops.attention.samples:backward_samples",
)
forward, backward, packed_forward, packed_backward = narrower_launchers(varlen_forward, varlen_backward, cuda.as_slots)

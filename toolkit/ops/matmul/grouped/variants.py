"""The CUDA launchers of a grouped product, and of its weights' gradient. Their signatures are those in `cuda.py`."""

from __future__ import annotations

from typing import Any

from toolkit.core.context import Context
from toolkit.core.variants import Variant, Variants, has_wgmma
from toolkit.ops.matmul.grouped import cuda
from toolkit.ops.matmul.variants import dtype_name, retiled

SM90 = "toolkit.ops.matmul.sm90.grouped"
SHORT_GROUP = 128


def _size_class(x: Any, matrices: int) -> str:
    """By the mean, since the counts stay on the device."""
    return "short groups" if x.shape[1] * x.shape[2] <= SHORT_GROUP * matrices else "long groups"


def _forward_kind(ctx: Context, x: Any, weights: Any, *others: Any, transpose: bool = False, **attrs: Any) -> str:
    return f"{dtype_name(x.dtype)} {'NT' if transpose else 'NN'} {_size_class(x, weights.shape[0])}"


def _weights_kind(ctx: Context, x: Any, out_grad: Any, counts: Any, out: Any, **attrs: Any) -> str:
    return f"{dtype_name(x.dtype)} TN {_size_class(x, out.shape[0])}"


forward = Variants(
    "grouped_matmul",
    [
        Variant("portable", cuda.forward),
        *retiled(cuda.forward),
        Variant("sm90", f"{SM90}:forward", f"{SM90}:supports", can_hang=True, runs_on=has_wgmma),
    ],
    _forward_kind,
    samples="toolkit.ops.matmul.grouped.samples:forward_samples",
)
weights_backward = Variants(
    "grouped_matmul_weights_grad",
    [
        Variant("portable", cuda.weights_backward),
        *retiled(cuda.weights_backward),
        Variant("sm90", f"{SM90}:weights_backward", f"{SM90}:supports", can_hang=True, runs_on=has_wgmma),
    ],
    _weights_kind,
    samples="toolkit.ops.matmul.grouped.samples:weights_samples",
)

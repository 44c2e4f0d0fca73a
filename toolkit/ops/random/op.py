from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

import ml_dtypes
import numpy as np

from toolkit.core.arguments import check_dtype, check_integer, check_shape
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.random import draw_key
from toolkit.core.reshard import spread
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import FLOATS, INDICES, as_dtype, boolean, float32, int64
from toolkit.ops.indexing.rules import preferred
from toolkit.ops.memory.constants import Options, Size, joined, options_like, spec_for
from toolkit.sharding import Mesh, Spec, einsum_rule
from toolkit.sharding.notation import Notation, axis_letters
from toolkit.sharding.placements import Placement
from toolkit.sharding.spec import Shape

MAX_ROWS = 2**31 - 1


def _infer(key: TensorType, *, shape: Shape, dtype: np.dtype, distribution: str, like: Any = (), **bounds: int) -> Any:
    check_dtype("key", key, INDICES)
    check_shape("key", key, 2)
    out = TensorType(shape, dtype)
    check_dtype(distribution, out, int64 if distribution == "integer" else FLOATS)
    last_split = max((getattr(each, "axis", 0) for each in like), default=0)
    if math.prod(shape[:last_split]) > MAX_ROWS:
        raise ValueError(f"size: got {shape}, wanted at most {MAX_ROWS:,} rows before a split axis")
    return out


@einsum_rule
def _rule(key: Spec, *, shape: Shape, like: Sequence[Placement] = (), **attrs: Any) -> Notation:
    """Each device draws its own piece, so the result is split as the placements `like` ask."""
    letters = axis_letters(len(shape))
    return Notation(f"1->{letters}", prefer=preferred(like, letters, key))


random_op = Op(
    "random",
    inputs=("key",),
    infer=_infer,
    rule=_rule,
    constant_outputs=("out",),
    integer_inputs=("key",),
    **launchers(__name__, "draw"),
)


def _draw(
    size: Size,
    law: dict[str, Any],
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
    mesh: Mesh | None = None,
    placements: Sequence[Placement] | None = None,
) -> Tensor:
    spec, dtype = spec_for(size, mesh, placements), float32 if dtype is None else as_dtype(dtype)
    drawn_dtype = int64 if law["distribution"] == "integer" else dtype
    if drawn_dtype not in FLOATS and law["distribution"] != "integer":
        raise TypeError(f"dtype: got {dtype}, wanted a floating-point one; tk.randint draws whole numbers")
    key = draw_key(get_device(device).name)
    key = key if mesh is None else spread(key, mesh)
    drawn = random_op(key, shape=spec.shape, dtype=drawn_dtype, like=spec.reduced().placements, **law)
    return drawn.astype(dtype).reshard(spec.placements).requires_grad_(requires_grad)


def rand(*size: Size, **options: Unpack[Options]) -> Tensor:
    """Uniform values from 0 up to, but never, 1; by default float32. The keywords are those of `full`."""
    return _draw(joined(size), {"distribution": "uniform"}, **options)


def randn(*size: Size, **options: Unpack[Options]) -> Tensor:
    """Standard normal values, by default float32. The keywords are those of `full`."""
    return _draw(joined(size), {"distribution": "normal"}, **options)


def rand_like(x: Any, **options: Unpack[Options]) -> Tensor:
    """`rand`, placed as by `full_like`."""
    (x,) = as_tensors(x)
    return rand(x.shape, **options_like(x, options))


def randn_like(x: Any, **options: Unpack[Options]) -> Tensor:
    """`randn`, placed as by `full_like`."""
    (x,) = as_tensors(x)
    return randn(x.shape, **options_like(x, options))


def _whole_numbers(dtype: np.dtype) -> tuple[int, int]:
    """The ends of the range in which the dtype holds every whole number."""
    if dtype in FLOATS:
        most = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        return -most, most
    return (0, 1) if dtype == boolean else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def randint(low: Any = None, high: Any = None, size: Any = None, **options: Unpack[Options]) -> Tensor:
    """``randint(high, size)`` or ``randint(low, high, size)``: uniform whole numbers below `high`, by default int64."""
    if size is None and isinstance(high, Sequence):
        high, size = None, high
    if high is None or low is None:
        low, high = 0, low if high is None else high
    if not isinstance(size, Sequence):
        raise TypeError(f"size: got {size!r}, wanted a tuple of lengths")
    dtype = options["dtype"] = int64 if options.get("dtype") is None else as_dtype(options["dtype"])
    low, high, (least, most) = check_integer("low", low), check_integer("high", high), _whole_numbers(dtype)
    if not least <= low < high <= most + 1 or high - low == 2**64:
        raise ValueError(f"low and high: got {low} and {high}, wanted low < high, and numbers that {dtype} holds")
    return _draw(size, {"distribution": "integer", "low": low, "high": high}, **options)

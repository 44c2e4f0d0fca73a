"""The calls that go up to a higher layer. Each is declared here with its type, and filled in once by that layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from toolkit.core.op import Op
    from toolkit.core.tensor import Tensor
    from toolkit.devices.base import Device
    from toolkit.sharding import Spec
    from toolkit.sharding.placements import Placement

    Unary = Callable[[Any], Tensor]
    Binary = Callable[[Any, Any], Tensor]
    Reduction = Callable[[Tensor, Any, bool], Tensor]


class TensorFunctions:
    """What the methods of `Tensor` and `SelectedRows`, and the tape, compute with. See `ops/methods.py`."""

    apply: Callable[[Op, Sequence[Any], dict[str, Any]], tuple[Any, ...]]
    backward: Callable[[Tensor, Any, bool], None]
    settle: Callable[[Sequence[Tensor]], None]

    # Placements, devices and other libraries
    gather: Callable[[Tensor], Tensor]
    reshard: Callable[[Tensor, Sequence[Placement]], Tensor]
    to: Callable[[Tensor, str], Tensor]
    reduce_for_pickle: Callable[[Tensor], tuple[Any, ...]]
    dlpack: Callable[..., Any]
    dlpack_device: Callable[[Tensor], tuple[int, int]]
    cuda_array_interface: Callable[[Tensor], dict[str, Any]]

    # Memory
    full: Callable[[Spec, float, np.dtype, Device], Tensor]
    clone: Op
    cast: Callable[[Tensor, Any], Tensor]
    conform: Callable[[str, Any, Tensor], Tensor]
    assign: Callable[[Tensor, Any], None]
    update: Callable[[Tensor, Tensor], Tensor]
    accumulate: Op
    accumulate_in_float32: Op
    add_three: Op

    # Arithmetic
    add: Binary
    subtract: Binary
    multiply: Binary
    divide: Binary
    matmul: Binary
    power: Binary
    floor_divide: Binary
    remainder: Binary
    maximum: Binary
    minimum: Binary
    clamp: Callable[[Any, Any, Any], Tensor]
    abs: Unary
    relu: Unary
    sigmoid: Unary
    tanh: Unary
    exp: Unary
    log: Unary
    sqrt: Unary
    rsqrt: Unary
    sin: Unary
    cos: Unary

    # Logic
    compare: Callable[[str, Any, Any], Tensor]
    bitwise: Callable[[str, Any, Any], Tensor]
    invert: Callable[[Tensor], Tensor]
    logical_and: Binary
    logical_or: Binary
    logical_xor: Binary
    logical_not: Unary
    where: Callable[[Any, Any, Any], Tensor]
    masked_fill: Callable[[Any, Any, Any], Tensor]
    tril: Callable[[Any, int], Tensor]
    triu: Callable[[Any, int], Tensor]

    # Along axes
    sum: Reduction
    sum_gradient: Reduction
    mean: Reduction
    max: Reduction
    min: Reduction
    any: Reduction
    all: Reduction
    logsumexp: Reduction
    var: Callable[[Tensor, Any, bool, float], Tensor]
    std: Callable[[Tensor, Any, bool, float], Tensor]
    softmax: Callable[[Any, int], Tensor]
    log_softmax: Callable[[Any, int], Tensor]

    # Shapes
    reshape: Callable[[Tensor, Sequence[int]], Tensor]
    transpose: Callable[[Tensor, Sequence[int] | None], Tensor]
    swap_axes: Callable[[Tensor, int, int], Tensor]
    index: Callable[[Tensor, Any], Tensor]
    squeeze: Callable[[Tensor, Any], Tensor]
    unsqueeze: Callable[[Tensor, int], Tensor]
    flatten: Callable[[Tensor, int, int], Tensor]
    expand: Callable[[Tensor, Sequence[int]], Tensor]
    split: Callable[[Tensor, Any, int], tuple[Tensor, ...]]
    roll: Callable[[Tensor, Any, Any], Tensor]
    concatenate: Callable[[Sequence[Any]], Tensor]

    # Positions and order
    gather_along: Callable[[Tensor, int, Any], Tensor]
    scatter: Callable[..., Tensor]
    scatter_add: Callable[[Tensor, int, Any, Any], Tensor]
    index_select: Callable[[Tensor, int, Any], Tensor]
    argmax: Callable[..., Tensor]
    argmin: Callable[..., Tensor]
    argsort: Callable[..., Tensor]
    sort: Callable[..., Any]
    topk: Callable[[Tensor, int, int, bool, bool], Any]
    cumsum: Callable[..., Tensor]

    # Sparse gradients
    embedding: Binary
    count_rows: Callable[[Tensor], Tensor]
    merge_rows: Op
    select_rows: Op
    rows_to_dense: Op


functions = TensorFunctions()

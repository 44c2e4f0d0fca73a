"""softmax(scale * q k^T + mask) v, for separate q, k and v or for the three packed in one tensor.

The forward pass saves `stats`: each row's largest score and its sum of exp(score - largest). They stay apart because
one log-sum-exp would round the sum away beside a mask of -1e9.

`varlen_attention` is the same with lengths that are data: the segments of packed sequences, and the `start` of the
queries in a cache, which is added to the causal offset. It also gives the log-sum-exp.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit.core.arguments import check_dtype, check_given, check_integer, check_number, check_shape
from toolkit.core.call import Call
from toolkit.core.creation import as_tensors
from toolkit.core.op import Op, TensorType, launchers
from toolkit.core.random import draw_key
from toolkit.core.tape import is_recorded
from toolkit.core.tensor import Tensor
from toolkit.devices.errors import error_code
from toolkit.dtypes import FLOATS, boolean
from toolkit.ops.attention import rules, shapes
from toolkit.ops.attention.context.active import Scope, scope_for
from toolkit.ops.dropout.op import upscale
from toolkit.ops.memory.op import zeros_like

WIDE_SEGMENT = error_code("attention: segment_ids: got {}, wanted ids that fit int32")


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool | str = False,
    dropout_rate: float = 0.0,
    *,
    scale: float | None = None,
    window: int | None = None,
    segment_ids: Any = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q k^T + mask) v for each head, in memory that is linear in the length.

    q is [batch, queries, heads, size], k is [batch, keys, kv_heads, size], and v is like k but for a head size of its
    own, which the result has. Sizes are 1 to 256. Each of the kv_heads serves heads / kv_heads consecutive query heads.
    A query that sees no key gives zeros.

    mask
        Broadcasts to [batch, heads, queries, keys] and gets no gradient: a boolean one keeps the keys marked True, and
        a floating-point one is added to the scores in q's dtype.
    causal
        With True, query i sees keys 0 to i; with "last", the last query sees up to the last key.
    scale
        By default 1 / sqrt(size).
    window
        Causal, and a query sees only itself and the ``window - 1`` keys before it.
    segment_ids
        Integers [batch, length], or a pair of them for queries and keys. A query sees only the keys with its own id.
    return_lse
        Also return each query's log-sum-exp of its scores, [batch, heads, queries], which is differentiable. It is
        float32 for 16-bit q, and -inf where a query sees no key.

    Tiles that `causal`, `window` or `segment_ids` hide are skipped; those that `mask` hides are not.
    """
    return attend(q, k, v, mask, causal, dropout_rate, scale, window, segment_ids, return_lse)


def attend(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool | str = False,
    dropout_rate: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
    segment_ids: Any = None,
    return_lse: bool = False,
    start: Tensor | None = None,
) -> Any:
    """`attention`, whose first query may lie at the position `start`: an int64 scalar on the device."""
    check_given(q=q, k=k, v=v)
    is_pair = isinstance(segment_ids, tuple | list) and len(segment_ids) == 2 and _has_two_axes(segment_ids[0])
    q, k, v, mask, *segments = as_tensors(q, k, v, mask, *(segment_ids if is_pair else [segment_ids]))
    check_shape("q", q, "batch", "queries", "heads", "size")
    check_shape("k", k, "batch", "keys", "kv_heads", "size")
    queries, keys = q.shape[1], k.shape[1]
    offset = causal_offset(causal, queries, keys)
    if window is not None and offset is None and queries != keys:
        raise ValueError(f"causal: with a window, {queries} queries and {keys} keys, wanted True or 'last'")
    key, attrs = _settings(q.device, offset, dropout_rate, scale, window)
    inputs = q, k, v, broadcastable_mask(mask, q.dtype), key, segments[0], segments[-1]
    if scope := scope_for(q, k, v, is_decoding=start is not None or queries != keys):
        return _attend_in(scope, *inputs, return_lse=bool(return_lse), **attrs)
    # Backward could not rebuild exactly the scores of the decoding kernel.
    if queries == 1 and mask is None and key is None and segment_ids is None and not is_recorded([q, k, v]):
        attrs["split_keys"] = True
    return attend_plainly(*inputs, start=start, return_lse=bool(return_lse), **attrs)


def attend_plainly(*inputs: Any, start: Tensor | None = None, return_lse: bool = False, **attrs: Any) -> Any:
    """One op on q, k, v, the mask, the random key and the two segment ids."""
    if all(each is None for each in (*inputs[5:], start)) and not return_lse:
        return attention_op(*inputs[:5], **attrs)[0]
    out, _, lse = varlen_attention_op(*inputs, start, return_lse=return_lse, **attrs)
    return (out, lse) if return_lse else out


def _attend_in(scope: Scope, *inputs: Any, **attrs: Any) -> Any:
    """The arguments are checked before anything is sent."""
    types = [None if each is None else TensorType(each.shape, each.dtype) for each in (*inputs, None)]
    varlen_attention_op.output_types(types, attrs)
    return scope.attend(*inputs, **attrs)


def _has_two_axes(value: Any) -> bool:
    return len(value.shape if hasattr(value, "shape") else np.shape(value)) == 2


def packed_attention(qkv: Any, mask: Any = None, causal: bool | str = False, dropout_rate: float = 0.0) -> Tensor:
    """`attention` on qkv [batch, length, 3, heads, size], as one projection gives it, with no copies."""
    check_given(qkv=qkv)
    qkv, mask = as_tensors(qkv, mask)
    key, attrs = _settings(qkv.device, causal_offset(causal, 0, 0), dropout_rate)
    return attend_packed(qkv, broadcastable_mask(mask, qkv.dtype), key, **attrs)


def attend_packed(qkv: Tensor, mask: Tensor | None, key: Tensor | None, **attrs: Any) -> Tensor:
    """`packed_attention_op`, unless a `context_parallel` block applies."""
    if scope := scope_for(qkv):
        check_shape("qkv", qkv, "batch", "length", 3, "heads", "size")
        return _attend_in(scope, *(qkv[:, :, part] for part in range(3)), mask, key, None, None, **attrs)
    return packed_attention_op(qkv, mask, key, **attrs)[0]


def causal_offset(causal: bool | str, queries: int, keys: int) -> int | None:
    """Query i sees the keys up to i plus this; None if it sees them all."""
    if isinstance(causal, bool | np.bool_):
        return 0 if causal else None
    if isinstance(causal, str) and causal == "last":
        return keys - queries
    raise ValueError(f"causal: got {causal!r}, wanted False, True or 'last'")


def broadcastable_mask(mask: Tensor | None, dtype: np.dtype, name: str = "mask") -> Tensor | None:
    """The mask with four axes, and in `dtype` unless it is boolean."""
    if mask is None:
        return None
    check_dtype(name, mask, (boolean, *FLOATS))
    if mask.dtype not in (boolean, dtype) and dtype in FLOATS:
        mask = mask.astype(dtype)
    return mask if mask.ndim >= 4 else mask.reshape((1,) * (4 - mask.ndim) + mask.shape)


def _settings(
    device: str, offset: int | None, rate: float, scale: float | None = None, window: int | None = None
) -> tuple[Tensor | None, dict[str, Any]]:
    rate = float(check_number("dropout_rate", rate, 0, 1))
    attrs = {"causal_offset": offset, "dropout_rate": rate, "keep_scale": upscale(rate)}
    if scale is not None:
        attrs["scale"] = float(check_number("scale", scale))
    if window is not None:
        attrs.update(causal_offset=offset or 0, window=min(check_integer("window", window, 1), shapes.MAX_DISTANCE))
    return draw_key(device) if rate else None, attrs


def _backward(grad_op: Op) -> Callable[..., tuple[Any, ...]]:
    saved = grad_op.inputs[: grad_op.inputs.index("out_grad")]
    constants = [None] * (saved.index("out") - saved.index("mask"))

    def backward(call: Call, out_grad: Tensor | None, *lse_grad: Tensor | None) -> tuple[Any, ...]:
        if call.wants("mask"):
            raise NotImplementedError("mask: it requires a gradient, which attention does not give; detach it")
        attrs = {name: value for name, value in call.attrs.items() if name != "return_lse"}
        out_grad = zeros_like(call.out) if out_grad is None else out_grad
        grads = grad_op(*(getattr(call, name) for name in saved), out_grad, *lse_grad, **attrs)
        return *(grads if isinstance(grads, tuple) else [grads]), *constants

    return backward


def _declare(name: str, prefix: str, operands: tuple[str, ...], lengths: tuple[str, ...], *passes: Any) -> Op:
    """A forward op, with its gradient op. Each of the two `passes` is an `infer` and a rule."""
    (infer, rule), (infer_grad, grad_rule) = passes
    inputs, integers, is_packed = (*operands, "mask", "key", *lengths), ("key", *lengths), len(operands) == 1
    grad_op = Op(
        f"{name}_grad",
        inputs=(*inputs, "out", "stats", "out_grad", *["lse_grad"] * bool(lengths)),
        outputs=[f"{each}_grad" for each in operands],
        infer=infer_grad,
        rule=grad_rule,
        **shapes.flops(3, 2, is_packed),
        integer_inputs=integers,
        **launchers(__name__, f"{prefix}backward", cuda="variants"),
    )
    return Op(
        name,
        inputs=inputs,
        outputs=("out", "stats", *["lse"] * bool(lengths)),
        infer=infer,
        rule=rule,
        saves=(*inputs, "out", "stats"),
        backward=_backward(grad_op),
        constant_outputs=("stats",),
        grad=grad_op,
        **shapes.flops(1, 1, is_packed),
        integer_inputs=integers,
        **launchers(__name__, f"{prefix}forward", cuda="variants"),
    )


_QKV, _LENGTHS = ("q", "k", "v"), ("query_segments", "key_segments", "start")
attention_op = _declare(
    "attention", "", _QKV, (), (shapes.infer, rules.attention_rule), (shapes.infer_grad, rules.attention_grad_rule)
)
varlen_attention_op = _declare(
    "varlen_attention",
    "varlen_",
    _QKV,
    _LENGTHS,
    (shapes.infer_varlen, rules.varlen_rule),
    (shapes.infer_varlen_grad, rules.varlen_grad_rule),
)
packed_attention_op = _declare(
    "packed_attention",
    "packed_",
    ("qkv",),
    (),
    (shapes.infer_packed, rules.packed_attention_rule),
    (shapes.infer_packed_grad, rules.packed_attention_grad_rule),
)

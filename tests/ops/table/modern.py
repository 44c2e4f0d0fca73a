"""RMSNorm, split norms, rope, long-context attention, grouped products and the fused loss."""

import numpy as np
from scipy import special

import toolkit as tk
from tests.ops import attention_reference, references
from tests.ops.row import Row
from tests.ops.table.layers import IDS
from toolkit.ops.attention.cache.op import cache_write_op
from toolkit.ops.matmul.grouped.op import grouped_matmul_op
from toolkit.ops.moe.assign.op import assign_op, kept_weights, spread_op

SEGMENTS = np.array([[0, 0, 0, 1, 1, 2], [7, 7, 3, 3, 3, 3], [1, 2, 1, 2, 1, 2]])
POSITIONS = np.array([[0, 1, 2, 3], [9, 500, 4, 4], [3, 2, 1, 0]])
COUNTS = np.array([3, 0, 1, 2, 0])
CHOICES = np.random.default_rng(0).integers(-1, 4, (12, 2))


def torch_rms_norm(lib, x, scale):
    return lib.nn.functional.rms_norm(x, [6], scale, 1e-6)


def summed_and_normalised(x, residual, scale):
    return references.rms_norm(x + residual, scale, saved=(x + residual).rounded()), x + residual


def packed_window(lib, q, k, v, ids):
    return lib.ops.attention(q, k, v, scale=0.4, window=3, segment_ids=ids, return_lse=True)


def packed_window_reference(q, k, v, ids):
    mask = attention_reference.visible(6, 6, window=3, segment_ids=(ids, ids))
    return attention_reference.attention(q, k, v, mask, device="cuda", scale=0.4, return_lse=True)


def through_a_cache(lib, q, k, v):
    cache = tk.nn.KVCache(1, 3, 7, 2, 8, 4, q.dtype, q.device, q.mesh or k.mesh or v.mesh)
    with tk.no_grad():
        first = cache.attend(0, q[:, :4], k[:, :4], v[:, :4], window=3)
        cache.advance(4)
        return lib.ops.concatenate([first, cache.attend(0, q[:, 4:], k[:, 4:], v[:, 4:], window=3)], axis=1)


def written(lib, cache, new):
    cache_write_op(cache := cache.detach().clone(), new.detach(), np.array(2))
    return cache


def in_parts(lib, x, weights, counts):
    """As under expert parallelism: two token groups, and the experts in two parts."""
    return grouped_matmul_op(x, weights, counts, None)


def in_parts_reference(x, weights, counts):
    parts = [slice(0, 3), slice(3, 5)]
    return np.stack(
        [
            np.stack([references.grouped_matmul(x[d, p], weights[own], counts[d, own]) for p, own in enumerate(parts)])
            for d in range(2)
        ]
    )


def routed(name, groups, capacity):
    def ours(lib, x, weights, expert_id):
        index, kept, counts = assign_op(expert_id, experts=4, groups=groups, capacity=capacity)
        rows = (1, 24) if capacity is None else (4, groups * capacity)
        y = spread_op(x, kept, index, rows=rows, groups=groups)
        return lib.ops.moe_combine(y * y, kept_weights(weights, kept).astype(weights.dtype), index, groups), counts

    def reference(x, weights, expert_id):
        by_group = (expert_id[..., None] == np.arange(4)).reshape(groups, -1, 2, 4)
        queued = by_group.swapaxes(1, 2).reshape(groups, -1, 4).cumsum(1).reshape(groups, 2, -1, 4).swapaxes(1, 2)
        kept = (by_group & (queued <= (capacity or 24))).any(3).reshape(12, 2)
        return x * x * (weights * kept).sum(1, keepdims=True), by_group.sum((1, 2), dtype=np.int32)

    return Row(name, ours, reference, (12, 5), (12, 2), CHOICES, torch=False, stepwise=True)


ROWS = [
    Row("rms_norm", lambda lib, *x: lib.ops.rms_norm(*x), references.rms_norm, (3, 4, 6), (6,), torch=torch_rms_norm),
    Row(
        "add_rms_norm",
        lambda lib, *x: lib.ops.add_rms_norm(*x),
        summed_and_normalised,
        *[(3, 4, 6)] * 2,
        (6,),
        torch=False,
    ),
    Row(
        "split_rms_norm",
        lambda lib, *x: lib.ops.split_rms_norm(*x),
        references.rms_norm,
        (3, 4, 6),
        (6,),
        torch=torch_rms_norm,
    ),
    Row(
        "split_layer_norm",
        lambda lib, *inputs: lib.ops.split_layer_norm(*inputs),
        lambda *inputs: references.layer_norm(*inputs)[0],
        *[(3, 4, 6), (6,), (6,)],
        torch=lambda lib, x, *affine: lib.layer_norm(x, [6], *affine),
    ),
    Row(
        "swiglu",
        lambda lib, *inputs: lib.ops.swiglu(*inputs),
        lambda gate, up: gate * special.expit(gate) * up,
        *[(4, 6), (4, 6)],
        torch=lambda lib, gate, up: lib.nn.functional.silu(gate) * up,
    ),
    Row("rope", lambda lib, x: lib.ops.rope(x), references.rope, (3, 4, 2, 8), torch=False),
    Row(
        "interleaved rope",
        lambda lib, x, positions: lib.ops.rope(x, positions, 100, True),
        lambda x, positions: references.rope(x, positions, 100, True),
        *[(3, 4, 2, 6), POSITIONS],
        torch=False,
    ),
    Row(
        "packed window",
        packed_window,
        packed_window_reference,
        (3, 6, 4, 8),
        (3, 6, 2, 8),
        (3, 6, 2, 4),
        SEGMENTS,
        torch=False,
        casts=True,
    ),
    Row(
        "through a cache",
        through_a_cache,
        None,
        *[(3, 5, 4, 8), (3, 5, 2, 8), (3, 5, 2, 4)],
        grad=False,
    ),
    Row(
        "cache_write",
        written,
        lambda cache, new: np.concatenate([cache[:, :2], new, cache[:, 4:]], 1),
        *[(3, 5, 2, 4), (3, 2, 2, 4)],
        torch=False,
        exact=True,
        grad=False,
    ),
    Row(
        "grouped_matmul",
        lambda lib, *inputs: lib.ops.grouped_matmul(*inputs),
        references.grouped_matmul,
        *[(7, 6), (5, 6, 4), COUNTS, (5, 4)],
        torch=False,
    ),
    Row(
        "grouped_matmul in parts",
        in_parts,
        in_parts_reference,
        (2, 2, 4, 6),
        (5, 6, 3),
        np.stack([COUNTS, COUNTS[::-1]]),
        torch=False,
    ),
    routed("dropless rows", 6, None),
    routed("rows with a capacity", 2, 2),
    Row(
        "linear_cross_entropy",
        lambda lib, *inputs: lib.ops.linear_cross_entropy(*inputs, ignore_index=2),
        lambda x, weight, labels: references.cross_entropy(
            references.rounded_gradient(x @ weight.T), labels, ignore_index=2
        ),
        *[(3, 4, 6), (7, 6), IDS],
        torch=False,
        casts=True,
    ),
]

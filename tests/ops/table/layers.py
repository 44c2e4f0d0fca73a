"""Norms, dropout, attention, embedding and the loss. Each has a test file of its own for its sizes and edges."""

import numpy as np

import toolkit as tk
from tests.ops import attention_reference, references
from tests.ops.references import dropout_mask
from tests.ops.row import SEED, Row
from toolkit.ops.attention.op import packed_attention
from toolkit.ops.attention.packing.op import pack_op
from toolkit.ops.loss.padded_logits.op import padded_cross_entropy
from toolkit.ops.norm.add_norm.op import add_layer_norm_op
from toolkit.ops.norm.residual.op import bias_dropout_residual_op
from toolkit.ops.norm.rms_norm.op import rms_norm_op

IDS = np.array([[0, 6, 2, 2], [5, 1, 6, 3], [4, 4, 0, 1]], np.int32)


def dropped(x):
    return x * dropout_mask(x.shape, 0.25, SEED) / 0.75


def residual(lib, x, bias, skipped, *norm):
    key, epsilon = np.array([SEED, 0]), 1e-5 if norm else None
    inputs = x, bias, skipped, key, *(norm or [None, None])
    return bias_dropout_residual_op(*inputs, rate=0.25, keep_scale=1 / 0.75, epsilon=epsilon)[0]


def residual_reference(x, bias, skipped, *norm):
    summed = dropped(x + bias) + skipped
    return references.layer_norm(summed, *norm, saved=summed.rounded())[0] if norm else summed


def both(out, summed, *statistics):
    """Each result alone, and one that sends gradients to both at once."""
    return out, summed, out + summed


def add_layer_norm(lib, x, skipped, scale, bias):
    return both(*add_layer_norm_op(x, skipped, np.array([SEED, 0]), scale, bias, rate=0.25, keep_scale=1 / 0.75))


def add_layer_norm_reference(summed, scale, bias):
    summed = summed.rounded()
    return both(references.layer_norm(summed, scale, bias)[0].rounded(), summed)


def add_rms_norm_reference(summed, scale):
    summed = summed.rounded()
    return both(references.rms_norm(summed, scale).rounded(), summed)


def attention(lib, q, k, v):
    return lib.ops.attention(q, k, v, None, "last", 0.25)


def attention_reference_with_dropout(q, k, v):
    kept = dropout_mask((q.shape[0], q.shape[2], q.shape[1], k.shape[1]), 0.25, SEED)
    return attention_reference.attention(q, k, v, None, "last", kept / 0.75, device="cuda")


def torch_attention(lib, *qkv):
    heads_first = (each.transpose(1, 2) for each in qkv)
    return lib.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def torch_cross_entropy(lib, logits, labels):
    wide = logits.to(lib.promote_types(logits.dtype, lib.float32))
    return lib.nn.functional.cross_entropy(wide.flatten(0, 1), labels.flatten().long(), ignore_index=2)


def packed(lib, *parts):
    return pack_op(*parts, *[None] * (6 - len(parts)))[: len(parts) // 3]


def stacked(*parts):
    return [np.stack(parts[first : first + 3]) for first in range(0, len(parts), 3)]


def selected_rows(lib, ids, values):
    return [part.merge().to_dense() for part in tk.SelectedRows(ids, values.detach(), 7).split([3, 4])]


ROWS = [
    Row("dropout", lambda lib, x: lib.ops.dropout(x, 0.25), dropped, (4, 6), torch=False),
    Row(
        "layer_norm",
        lambda lib, *inputs: lib.ops.layer_norm(*inputs),
        lambda *inputs: references.layer_norm(*inputs)[0],
        *[(3, 4, 6), (6,), (6,)],
        torch=lambda lib, x, *affine: lib.layer_norm(x, [6], *affine),
    ),
    Row(
        "layer_norm of two axes",
        lambda lib, x: lib.ops.layer_norm(x, begin_norm_axis=1),
        lambda x: references.layer_norm(x.reshape(4, 6))[0].reshape(4, 3, 2),
        (4, 3, 2),
        torch=lambda lib, x: lib.layer_norm(x, [3, 2]),
    ),
    Row(
        "fast_ln",
        lambda lib, *inputs: lib.ops.fast_ln(*inputs)[0],
        lambda *inputs: references.layer_norm(*inputs)[0],
        *[(4, 6), (6,), (6,)],
        torch=False,
    ),
    Row("residual", residual, residual_reference, (3, 4, 6), (6,), (3, 4, 6), torch=False),
    Row("residual and norm", residual, residual_reference, (3, 4, 6), (6,), (3, 4, 6), (6,), (6,), torch=False),
    Row(
        "add_layer_norm",
        add_layer_norm,
        lambda x, skipped, *affine: add_layer_norm_reference(dropped(x) + skipped, *affine),
        *[(3, 4, 6), (3, 4, 6), (6,), (6,)],
        torch=False,
    ),
    Row(
        "a stream's first layer norm",
        lambda lib, x, *affine: both(*add_layer_norm_op(x, None, None, *affine)),
        add_layer_norm_reference,
        *[(4, 8), (8,), (8,)],
        torch=False,
    ),
    Row(
        "a stream's rms_norm",
        lambda lib, x, skipped, scale: both(*rms_norm_op(x, scale, skipped, in_stream=True)),
        lambda x, skipped, scale: add_rms_norm_reference(x + skipped, scale),
        *[(4, 8), (4, 8), (8,)],
        torch=False,
    ),
    Row(
        "a stream's first rms_norm",
        lambda lib, x, scale: both(*rms_norm_op(x, scale, None, in_stream=True)),
        add_rms_norm_reference,
        *[(4, 8), (8,)],
        torch=False,
    ),
    Row(
        "attention",
        lambda lib, *qkv: lib.ops.attention(*qkv, causal=True),
        lambda *qkv: attention_reference.attention(*qkv, causal=True, device="cuda"),
        *[(2, 5, 3, 8)] * 3,
        torch=torch_attention,
    ),
    Row("grouped queries", attention, attention_reference_with_dropout, (3, 5, 4, 8), *[(3, 7, 2, 8)] * 2, torch=False),
    Row("one key head", attention, attention_reference_with_dropout, (3, 5, 4, 8), *[(3, 7, 1, 8)] * 2, torch=False),
    Row(
        "packed attention",
        lambda lib, qkv: packed_attention(qkv, causal=True, dropout_rate=0.25),
        lambda qkv: attention_reference_with_dropout(*(qkv[:, :, index] for index in range(3))),
        (2, 5, 3, 4, 8),
        torch=False,
    ),
    Row(
        "embedding",
        lambda lib, ids, table: lib.ops.embedding(ids, table, padding_idx=2),
        lambda ids, table: table[ids] * (ids != 2)[..., None],
        *[IDS, (7, 5)],
        torch=lambda lib, ids, table: lib.embedding(table, ids) * (ids != 2)[..., None],
        exact=True,
    ),
    Row(
        "selected rows",
        selected_rows,
        lambda ids, values: np.split(np.eye(7)[ids].T @ values, [3]),
        *[IDS.ravel(), (12, 5)],
        torch=False,
        exact=True,
        grad=False,
    ),
    Row(
        "cross_entropy",
        lambda lib, logits, labels: lib.ops.cross_entropy(logits, labels, ignore_index=2),
        lambda logits, labels: references.cross_entropy(logits, labels, ignore_index=2),
        *[(3, 4, 7), IDS],
        torch=torch_cross_entropy,
        casts=True,
    ),
    Row(
        "cross_entropy of each row",
        lambda lib, logits, labels: lib.ops.cross_entropy(logits, labels, reduction="none"),
        lambda logits, labels: references.cross_entropy(logits, labels, "none"),
        *[(3, 4, 7), IDS],
        torch=False,
        casts=True,
    ),
    Row(
        "padded logits",
        lambda lib, *inputs: padded_cross_entropy(*inputs),
        lambda x, weight, labels: references.cross_entropy((x @ weight.mT).rounded(), labels),
        *[(3, 4, 6), (11, 6), np.where(IDS == 2, -100, IDS + 4)],
        torch=False,
        casts=True,
    ),
    Row("packed weights", packed, stacked, *[(3, 2, 4)] * 3, *[(3, 2)] * 3, torch=False, exact=True),
    Row("packed weights alone", packed, stacked, *[(3, 1, 5)] * 3, torch=False, exact=True),
]

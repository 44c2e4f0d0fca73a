"""The ops. A simple one is a declaration for `builders`; any other has `op.py`, `rules.py`, `cuda.py` and `cpu.py`."""

import toolkit.core.random
import toolkit.ops.attention.cache.op
import toolkit.ops.attention.packing.op
import toolkit.ops.loss.padded_logits.op
import toolkit.ops.matmul.feed_forward
import toolkit.ops.methods
import toolkit.ops.moe.assign.op
import toolkit.ops.names
import toolkit.ops.norm.add_norm.op
import toolkit.ops.norm.residual.op
import toolkit.ops.optim.clip.op
import toolkit.ops.optim.sparse.op
import toolkit.ops.random.op  # noqa: F401  (importing an op registers it)
from toolkit.core import registry as _registry
from toolkit.ops.attention.context.scope import context_parallel, ring_attention, ulysses_attention, zigzag_order
from toolkit.ops.attention.fused.op import fused_attention, fused_attention_grad
from toolkit.ops.attention.op import attention
from toolkit.ops.attention.rope.op import rope
from toolkit.ops.dropout.op import dropout
from toolkit.ops.elementwise.functions import (
    cos,
    exp,
    gelu,
    log,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    swiglu,
    tanh,
)
from toolkit.ops.embedding.op import embedding, lookup_table, lookup_table_grad, lookup_table_sparse_grad
from toolkit.ops.loss.cross_entropy.op import cross_entropy
from toolkit.ops.loss.linear_cross_entropy.op import linear_cross_entropy
from toolkit.ops.matmul.grouped.op import grouped_matmul
from toolkit.ops.matmul.op import matmul
from toolkit.ops.moe.aux_loss.op import moe_aux_loss
from toolkit.ops.moe.combine.op import moe_combine
from toolkit.ops.moe.gate_dispatch.op import moe_capacity, moe_gate_dispatch, moe_gate_dispatch_grad
from toolkit.ops.norm.layer_norm.op import fast_ln, fast_ln_grad, layer_norm, layer_norm_grad
from toolkit.ops.norm.rms_norm.op import add_rms_norm, rms_norm
from toolkit.ops.norm.split.op import split_layer_norm, split_rms_norm
from toolkit.ops.softmax import log_softmax, softmax, softmax_grad
from toolkit.ops.views.op import concatenate

_registry.has_every_builtin = True

__all__ = [
    "add_rms_norm",
    "attention",
    "concatenate",
    "context_parallel",
    "cos",
    "cross_entropy",
    "dropout",
    "embedding",
    "exp",
    "fast_ln",
    "fast_ln_grad",
    "fused_attention",
    "fused_attention_grad",
    "gelu",
    "grouped_matmul",
    "layer_norm",
    "layer_norm_grad",
    "linear_cross_entropy",
    "log",
    "log_softmax",
    "lookup_table",
    "lookup_table_grad",
    "lookup_table_sparse_grad",
    "matmul",
    "moe_aux_loss",
    "moe_capacity",
    "moe_combine",
    "moe_gate_dispatch",
    "moe_gate_dispatch_grad",
    "relu",
    "ring_attention",
    "rms_norm",
    "rope",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softmax_grad",
    "softplus",
    "split_layer_norm",
    "split_rms_norm",
    "sqrt",
    "swiglu",
    "tanh",
    "ulysses_attention",
    "zigzag_order",
]


def __dir__() -> list[str]:
    return __all__

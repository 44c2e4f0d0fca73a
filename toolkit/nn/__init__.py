"""Layers, optimizers and a transformer, with PyTorch's names and habits."""

from collections.abc import Callable as _Callable

from toolkit.nn.clipping import clip_grad_norm_
from toolkit.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from toolkit.nn.fused_attention import FusedAttention
from toolkit.nn.kv_cache import KVCache
from toolkit.nn.layers import Dropout, Embedding, LayerNorm, Linear, RMSNorm
from toolkit.nn.mlp import MLP
from toolkit.nn.module import Module
from toolkit.nn.moe import MoE, Routing
from toolkit.nn.optimizers import SGD, Adam, AdamW
from toolkit.nn.parameter import Parameter
from toolkit.nn.routers import Choice, ExpertChoice, TopK
from toolkit.nn.transformer import Transformer, TransformerConfig

load_gpt2: _Callable[..., Transformer]
"""The public name of `toolkit.models.gpt2_transformer.load_gpt2`, which lies above `parallel`. `toolkit` binds it."""

__all__ = [
    "MLP",
    "SGD",
    "Adam",
    "AdamW",
    "Choice",
    "Dropout",
    "Embedding",
    "ExpertChoice",
    "FusedAttention",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MoE",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "RMSNorm",
    "Routing",
    "Sequential",
    "TopK",
    "Transformer",
    "TransformerConfig",
    "clip_grad_norm_",
    "load_gpt2",
]


def __dir__() -> list[str]:
    return __all__

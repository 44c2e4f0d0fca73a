"""Loads GPT-2 weights, as Hugging Face stores them, into a `Transformer`."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.core.creation import tensor
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.models.hub import find_file, find_weights
from toolkit.nn.loading import lossy_cast, some
from toolkit.nn.tensor_files import read_arrays, read_json
from toolkit.nn.transformer import Transformer, TransformerConfig
from toolkit.parallel.strategy import parallelize
from toolkit.sharding import Mesh

_CAUSAL_MASKS = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # constants, which older files store
_REQUIRED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_SIZES = {
    "vocabulary": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
}
_NAMES = {
    "tokens.weight": "wte.weight",
    "positions": "wpe.weight",
    "norm.": "ln_f.",
    "head.": "lm_head.",
    "attention_norm.": "ln_1.",
    "attention.qkv_": "attn.c_attn.",
    "attention.out_": "attn.c_proj.",
    "feed_forward_norm.": "ln_2.",
    "feed_forward.up.": "mlp.c_fc.",
    "feed_forward.down.": "mlp.c_proj.",
}


def load_gpt2(
    name: str | os.PathLike[str], device: str | None = None, mesh: Mesh | None = None, dtype: Any = None
) -> Transformer:
    """GPT-2 from a folder or from the Hugging Face hub, such as ``"distilbert/distilgpt2"``, without dropout.

    On a `mesh`, an axis named "tp" splits heads and hidden units, and the others split the batch; if there are
    several axes and none has that name, the last one stands in. For other layouts, use `tk.parallelize`.
    """
    device = get_device(device).name
    config, weights = find_file(name, "config.json"), find_weights(name)
    model = Transformer(_read_config(config), dtype, device="meta")
    stored = _stored_weights(weights, model.config.tie_embeddings)
    values = {id(own): _converted(key, own, stored) for key, own in model.state_dict().items()}
    if unused := sorted(stored.keys() - set(map(hugging_face_name, model.state_dict()))):
        raise ValueError(f"model.safetensors: it has {some(unused)}, for which config.json has no place")
    model._replace_tensors(lambda own: tensor(values[id(own)], own.dtype, device))
    if mesh is not None:
        names = mesh.axis_names
        split = "tp" if "tp" in names else names[-1] if len(names) > 1 else None
        parallelize(model, mesh, data=[axis for axis in names if axis != split], tensor=split)
    return model


def _read_config(path: Path) -> TransformerConfig:
    settings = read_json(path)
    for key, allowed in _REQUIRED_SETTINGS.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise ValueError(f"{path}: got {key} = {settings[key]!r}, wanted {' or '.join(map(repr, allowed))}")
    if missing := [key for key in _SIZES.values() if key not in settings]:
        raise ValueError(f"{path}: it lacks {', '.join(missing)}")
    return TransformerConfig(
        **{ours: settings[theirs] for ours, theirs in _SIZES.items()},
        hidden=settings.get("n_inner"),
        epsilon=settings.get("layer_norm_epsilon", 1e-5),
        tie_embeddings=settings.get("tie_word_embeddings", True),
    )


def hugging_face_name(name: str) -> str:
    """What GPT-2 calls one of a `Transformer`'s parameters."""
    block = ""
    if name.startswith("blocks."):
        _, index, name = name.split(".", 2)
        block = f"h.{index}."
    ours = next(prefix for prefix in _NAMES if name.startswith(prefix))
    return block + _NAMES[ours] + name.removeprefix(ours)


def _stored_weights(path: Path, is_tied: bool) -> dict[str, np.ndarray]:
    stored: dict[str, np.ndarray] = {}
    for key, value in read_arrays(path).items():
        name = key.removeprefix("transformer.")
        if is_tied and name == "lm_head.weight":
            name = "wte.weight"
        if _CAUSAL_MASKS.fullmatch(name):
            continue
        if stored.setdefault(name, value) is not value and not np.array_equal(stored[name], value):
            tied = " (config.json ties lm_head.weight to it)" * (is_tied and name == "wte.weight")
            raise ValueError(f"model.safetensors: it has two different values for {name}{tied}")
    return stored


def _converted(name: str, own: Tensor, stored: dict[str, np.ndarray]) -> np.ndarray:
    theirs = hugging_face_name(name)
    if theirs not in stored:
        raise ValueError(f"model.safetensors: it lacks {theirs}")
    # GPT-2 keeps its matrices as [in, out], where Linear has [out, in]; attention's only gain a head axis.
    value, wanted = stored[theirs], own.shape[::-1] if ".mlp." in theirs else own.shape
    if ".c_attn." in theirs:
        wanted = (*wanted[:-3], math.prod(wanted[-3:]))
    elif theirs.endswith("attn.c_proj.weight"):
        wanted = (math.prod(wanted[:2]), wanted[2])
    if value.shape != wanted:
        raise ValueError(f"model.safetensors: {theirs} is {value.shape}, which does not fit config.json's {wanted}")
    if fault := lossy_cast(value, own.dtype):
        raise ValueError(f"model.safetensors: {theirs} {fault}")
    return (value.T if ".mlp." in theirs else value).reshape(own.shape)

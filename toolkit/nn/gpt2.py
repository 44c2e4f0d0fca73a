"""Loads GPT-2 weights, as Hugging Face stores them, into a `Transformer`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.core.creation import tensor
from toolkit.core.registry import functions
from toolkit.devices import get_device
from toolkit.nn.checkpoints import read_arrays
from toolkit.nn.transformer import Transformer, TransformerConfig
from toolkit.sharding import Mesh

_FILES = ("config.json", "model.safetensors")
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
    config_file, weights_file = _find_files(name)
    model = Transformer(_read_config(config_file), dtype, device="meta")
    stored = {key.removeprefix("transformer."): value for key, value in read_arrays(weights_file).items()}
    values = {id(own): _converted(key, own.shape, stored) for key, own in model.state_dict().items()}
    model._replace_tensors(lambda module, key, own: tensor(values[id(own)], own.dtype, device))
    if mesh is not None:
        names = mesh.axis_names
        split = "tp" if "tp" in names else names[-1] if len(names) > 1 else None
        functions["parallelize"](model, mesh, data=[axis for axis in names if axis != split], tensor=split)
    return model


def _find_files(name: str | os.PathLike[str]) -> list[Path]:
    folder = Path(name)
    if folder.is_dir():
        if missing := [file for file in _FILES if not (folder / file).is_file()]:
            raise FileNotFoundError(f"name: the folder {folder} has no {' or '.join(missing)}")
        return [folder / file for file in _FILES]
    if not isinstance(name, str) or folder.is_absolute() or name.startswith(".") or folder.exists():
        raise FileNotFoundError(f"name: got {name}, wanted a folder that exists or a hub name")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ImportError(
            f'name: {name} is no folder; to download it, pip install "numba-mesh-toolkit[hub]"'
        ) from error
    try:
        return [Path(hf_hub_download(name, file)) for file in _FILES]
    except Exception as error:  # the hub's client raises many types, from several libraries
        raise OSError(f"name: {name} is no folder, and could not be had from the Hugging Face hub: {error}") from error


def _read_config(path: Path) -> TransformerConfig:
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error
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


def _converted(name: str, shape: tuple[int, ...], stored: dict[str, np.ndarray]) -> np.ndarray:
    theirs = hugging_face_name(name)
    if theirs not in stored:
        raise ValueError(f"model.safetensors: it lacks {theirs}")
    # GPT-2 keeps its matrices as [in, out], where Linear has [out, in]; attention's only gain a head axis.
    value = stored[theirs].T if ".mlp." in theirs else stored[theirs]
    if value.size != np.prod(shape) or (".attn." not in theirs and value.shape != shape):
        raise ValueError(f"model.safetensors: {theirs} is {stored[theirs].shape}, which does not fit config.json")
    return value.reshape(shape)

"""`from_pretrained` and `from_config`, for Hugging Face's folders."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.devices import get_device
from toolkit.models import deepseek_v3, ernie4_5_moe, gpt2, llama, mixtral
from toolkit.models.config import DecoderConfig
from toolkit.models.decoder import Decoder
from toolkit.models.hub import Name, find_file, find_weights
from toolkit.models.settings import Settings
from toolkit.models.weights import load_weights
from toolkit.nn.tensor_files import read_json
from toolkit.parallel import Batch, Place
from toolkit.parallel.strategy import parallelize
from toolkit.sharding import Mesh, Replicate

FAMILIES = {"gpt2": gpt2, "llama": llama, "mixtral": mixtral, "ernie4_5_moe": ernie4_5_moe, "deepseek_v3": deepseek_v3}
"""By `model_type`. Each has `read_config(settings)`, `stored_as(config, name, shape)` and `plan(config, tp, ep)`."""


def from_config(
    config: Name | Mapping[str, Any] | DecoderConfig,
    device: str | None = None,
    dtype: Any = None,
    recompute: bool = False,
    *,
    ignore: Sequence[str] = (),
) -> Decoder:
    """A model with random weights, from a config.json: its path, its folder, a hub name or a dict.

    A setting that is not implemented is refused, unless it matches a name or a pattern in `ignore`.
    """
    model_type, config = (None, config) if isinstance(config, DecoderConfig) else _read(config, _patterns(ignore))
    model = Decoder(dataclasses.replace(config, recompute=True) if recompute else config, dtype, device)
    model.model_type = model_type
    return model


def family_plan(model: Decoder, tensor: str | None = "tp", expert: str | None = None) -> dict[str, Any]:
    """The plan that the model's family ships, for `tk.parallelize`; without the entries of an axis that is None.

    `tensor` splits heads, hidden units and the vocabulary, and `expert` the experts and the batch.
    """
    if not isinstance(model, Decoder) or model.model_type is None:
        raise ValueError("model: wanted one made from a config.json; for any other, see tk.parallel.preset")
    whole = FAMILIES[model.model_type].plan(model.config, tensor, expert)
    plan = {path: each for path, each in whole.items() if None not in (each if isinstance(each, dict) else [each.axis])}
    if tensor is not None:
        plan["embedded"] = Place({tensor: Replicate()}, "each id's row comes from the device that holds it")
    return plan if expert is None else {"": Batch(expert), **plan}


def from_pretrained(
    name_or_folder: Name,
    device: str | None = None,
    mesh: Mesh | None = None,
    dtype: Any = None,
    *,
    recompute: bool = False,
    ignore: Sequence[str] = (),
    strategy: Mapping[str, Any] | None = None,
) -> Decoder:
    """GPT-2, Llama, Mixtral, ERNIE 4.5 MoE or DeepSeek-V3, in evaluation mode, and by default in float32.

    On a `mesh`, the axis "tp" splits heads, hidden units and the vocabulary, "ep" splits the experts and the batch, and
    any other splits the batch. Or give as `strategy` the keywords of `tk.parallelize`, such as `plan` and `pipeline`.
    A rank holds its shards and one stored tensor at a time.
    A setting or a tensor that is not implemented is refused, unless it matches a name or a pattern in `ignore`.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder: got {type(name_or_folder).__name__}, wanted a hub name or a folder")
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh: got {mesh!r}, wanted a tk.Mesh")
    target, ignore = get_device(device), _patterns(ignore)
    if strategy is not None and (mesh is None or not isinstance(strategy, Mapping)):
        raise TypeError(f"strategy: got {strategy!r} with mesh={mesh}, wanted a dict of keywords, and a mesh")
    model = from_config(find_file(name_or_folder, "config.json"), "meta", dtype, recompute, ignore=ignore)
    config, family = model.config, FAMILIES[model.model_type or ""]
    if mesh is not None and strategy is None:
        tensor = "tp" if "tp" in mesh.axis_names else None
        expert = "ep" if "ep" in mesh.axis_names and any(map(config.has_experts, range(config.layers))) else None
        data = [axis for axis in mesh.axis_names if axis not in (tensor, expert)]
        strategy = {"data": data, "plan": family_plan(model, tensor, expert)}
    if mesh is not None and strategy is not None:
        parallelize(model, mesh, **strategy)
    load_weights(model, find_weights(name_or_folder), functools.partial(family.stored_as, config), target, ignore)
    return model.eval()


def _patterns(ignore: Sequence[str]) -> list[str]:
    return [ignore] if isinstance(ignore, str) else list(ignore)


def _read(config: Any, ignore: Sequence[str]) -> tuple[str, DecoderConfig]:
    where: object = "config"
    if isinstance(config, str | os.PathLike):
        is_file = Path(config).is_file() or Path(config).suffix == ".json"
        where = path = Path(config) if is_file else find_file(config, "config.json")
        config = read_json(path)
    if not isinstance(config, Mapping):
        raise TypeError(f"config: got {type(config).__name__}, wanted a path or a dict, such as config.to_dict()")
    try:
        if (kind := config.get("model_type")) not in list(FAMILIES):
            raise ValueError(f"got model_type = {kind!r}, wanted one of {', '.join(FAMILIES)}")
        settings = Settings(config, ignore)
        found = FAMILIES[kind].read_config(settings)
        settings.refuse_the_rest()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    return kind, found

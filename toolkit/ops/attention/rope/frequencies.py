"""How fast each pair of a head turns: plain, or stretched for a longer context as Llama 3 and YaRN do it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.core.arguments import check_number

_ORIGINAL = "original_max_position_embeddings"
# For each kind, in Hugging Face's names: the settings that it needs, and the defaults of the others.
_KINDS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "default": ((), {}),
    "linear": (("factor",), {}),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), {}),
    "yarn": (
        ("factor", _ORIGINAL),
        {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale": 0, "mscale_all_dim": 0, "truncate": True},
    ),
}


def checked_scaling(scaling: Mapping[str, Any] | None) -> dict[str, Any]:
    """With its "rope_type", and every default filled in."""
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"scaling: got {scaling!r}, wanted a dict such as a config.json's rope_scaling")
    given = {name: value for name, value in (scaling or {}).items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in _KINDS:
        raise ValueError(f"scaling: got the rope_type {kind!r}, wanted one of {', '.join(_KINDS)}")
    needed, defaults = _KINDS[kind]
    if unknown := sorted(given.keys() - {*needed, *defaults}):
        raise ValueError(f"scaling: got {', '.join(unknown)}, which the rope_type {kind!r} does not take")
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"scaling: the rope_type {kind!r} needs {', '.join(missing)}")
    for name, value in given.items():
        if name != "truncate" and not 0 < check_number(f"scaling: {name}", value, 0) + ("mscale" in name) < math.inf:
            raise ValueError(f"scaling: {name}: got {value}, wanted a finite number above 0")
    if kind == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
        raise ValueError("scaling: wanted a high_freq_factor above the low_freq_factor")
    return {"rope_type": kind, **defaults, **given}


def radians_per_position(size: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    """Slow pairs are slowed down by the whole factor, fast ones not at all, and those between in part."""
    plain, kind = theta ** -(np.arange(0, size, 2) / size), scaling["rope_type"]
    slowed: Any = 1
    if kind == "llama3":
        turns = plain * scaling[_ORIGINAL] / math.tau
        slowed = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [1, 0])
    elif kind == "yarn":
        # The pairs that turn beta_fast and beta_slow times over the original context.
        fast, slow = (
            size / 2 * math.log(scaling[_ORIGINAL] / (scaling[name] * math.tau), theta)
            for name in ("beta_fast", "beta_slow")
        )
        fast, slow = (math.floor(fast), math.ceil(slow)) if scaling["truncate"] else (fast, slow)
        fast, slow = max(fast, 0), min(slow, size - 1)
        slowed = np.clip((np.arange(size // 2) - fast) / (slow - fast or 1e-3), 0, 1)
    return plain * (1 - slowed + slowed / scaling.get("factor", 1))


def yarn_gain(scaling: Mapping[str, Any], weight: float = 1) -> float:
    """By how much YaRN lengthens a query and a key, to keep attention as sharp in the longer context."""
    return 1 + 0.1 * weight * math.log(max(scaling["factor"], 1)) if scaling["rope_type"] == "yarn" else 1.0


def gain(scaling: Mapping[str, Any]) -> float:
    if scaling.get("attention_factor"):
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return yarn_gain(scaling, scaling["mscale"]) / yarn_gain(scaling, scaling["mscale_all_dim"])
    return yarn_gain(scaling)

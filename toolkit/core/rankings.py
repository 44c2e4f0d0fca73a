"""What the tuner found, on disk: a JSON file for each card, family of variants, and state of the family's code."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from toolkit import interrupts
from toolkit.core.sources import source_digest
from toolkit.jit.cache import digest

Rankings = dict[str, list[str]]
"""For each kind of call, the variants that passed and beat the default, fastest first."""

FOLDER_VARIABLE = "TOOLKIT_TUNING_DIR"
_RUNTIME = "toolkit.devices.cuda"  # compiles every kernel, and passes its arguments


def folder() -> Path:
    """Beside the kernel cache, but read even where nothing can be written."""
    from platformdirs import user_cache_path

    if override := os.environ.get(FOLDER_VARIABLE):
        return Path(override)
    return Path(os.environ.get("TOOLKIT_CACHE_DIR") or user_cache_path("numba-mesh-toolkit", False)) / "tuning"


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name, flags=re.ASCII)


def card_folder(device: Any) -> Path:
    """A slice of a card has the card's name but fewer multiprocessors, and so a folder of its own."""
    return folder() / f"{_plain(device.card)}-{digest(device.card, tuple(device.target))[:8]}"


def path_of(device: Any, family: str, modules: Sequence[str]) -> Path:
    with interrupts.deferred():
        from toolkit.jit import fingerprint, numba_compat

        compiler = fingerprint.kernel_key(None, numba_compat.nvvm_version())  # all that any kernel's key holds
    code = digest(family, source_digest([*modules, _RUNTIME]), compiler)
    return card_folder(device) / f"{_plain(family)}-{code[:16]}.json"


def read(device: Any, family: str, modules: Sequence[str], variants: Collection[str]) -> Rankings | None:
    """None unless this code has been tuned on this card."""
    try:
        if not os.path.isdir(card_folder(device)):
            return None
    except RuntimeError:  # the user has no home folder
        return None
    path = path_of(device, family, modules)
    try:
        found = json.loads(path.read_bytes())["rankings"]
        if not all(isinstance(names, list) and set(names) <= set(variants) for names in found.values()):
            raise ValueError("it names an unknown variant")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warnings.warn(
            f"{path} cannot be read ({type(error).__name__}: {error}), so {family} runs its default kernels; "
            "`python -m toolkit tune` writes it anew",
            stacklevel=2,
        )
        return None
    return found


def write(path: Path, rankings: Rankings, failures: dict[str, str]) -> None:
    """Whole or not at all, since other processes may be reading. `failures` are only for people to read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    try:
        draft.write_text(json.dumps({"rankings": rankings, "failures": failures}, indent=1) + "\n", "utf-8")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)

"""Finds a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import os
from pathlib import Path

from toolkit.nn.tensor_files import WEIGHT_FILES, read_index

Name = str | os.PathLike[str]


def find_file(name: Name, *choices: str) -> Path:
    """The first of these files that the model has. From the hub it is downloaded once, with a progress bar."""
    folder = Path(name)
    if folder.is_dir():
        for file in choices:
            if (folder / file).is_file():
                return folder / file
        raise FileNotFoundError(f"name: the folder {folder} has no {' or '.join(choices)}")
    if not isinstance(name, str) or folder.is_absolute() or name.startswith(".") or folder.exists():
        raise FileNotFoundError(f"name: got {name}, wanted a folder that exists or a hub name")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError as error:
        raise ImportError(
            f'name: {name} is no folder; to download it, pip install "numba-mesh-toolkit[hub]"'
        ) from error
    for file in choices:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # the hub's client raises many types, from several libraries
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                continue
            raise OSError(
                f"name: {name} is no folder, and could not be had from the Hugging Face hub: {error}"
            ) from error
    raise FileNotFoundError(f"name: {name} on the Hugging Face hub has no {' or '.join(choices)}")


def find_weights(name: Name) -> Path:
    """The one file of weights, or the index of several, which then lie beside it."""
    path = find_file(name, *WEIGHT_FILES)
    if path.suffix == ".json" and not Path(name).is_dir():
        for shard in read_index(path):
            find_file(name, shard)
    return path

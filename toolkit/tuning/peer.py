"""PyTorch as the yardstick, where it is installed."""

from __future__ import annotations

import importlib
from typing import Any

from toolkit.core.tensor import Tensor

DEVICE = "cuda"


def missing_peer(device: str) -> str | None:
    """Why PyTorch cannot run on that device of its own, or None if it can."""
    try:
        torch = importlib.import_module("torch")
    except Exception as error:  # a broken installation raises anything
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        return "PyTorch is not installed" if is_absent else f"PyTorch cannot be imported ({error})"
    return None if device == "cpu" or torch.cuda.is_available() else f"PyTorch {torch.__version__} sees no GPU"


def peer_copy(tensor: Tensor, device: str) -> Any:
    """By way of the host, so that neither library holds the other's memory."""
    copy = importlib.import_module("torch").from_dlpack(tensor.detach().to("cpu").clone()).to(device)
    return copy.requires_grad_(tensor.requires_grad)

"""The demo's model, and how it is trained and judged."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import toolkit as tk
from toolkit.demo.families import SMALL

Model = tk.nn.Transformer | tk.models.Decoder
BATCH = 16
PEAK_RATE = 6e-3
BIAS_RATE = 5e-3  # five times DeepSeek's, for so short a run
CONFIG = tk.nn.TransformerConfig(context=64, width=96, layers=2, heads=4, hidden=192, experts=4, k=2, groups=8)
MESH_AXES = {
    "dp": "the batch and the experts",
    "tp": "heads and hidden units",
    "ep": "the experts, in place of dp",
    "cp": "the sequence, with ring attention",
    "pp": "the layers into stages",
}
MICROBATCHES = 2


def build_model(device: str, mesh: tk.Mesh | None = None, family: str | None = None) -> Model:
    """The same initial values on any device and mesh. A `family` is a published architecture, in small."""
    tk.seed(0)
    model: Model
    if family is None:
        model = tk.nn.Transformer(CONFIG, device=device)
    else:
        model = tk.models.from_config({"model_type": family, **SMALL[family]}, device)
    if mesh is None:
        return model
    data, tensor, expert, context, pipeline = (name if name in mesh.axis_names else None for name in MESH_AXES)
    shared: dict[str, Any] = {"tensor": tensor, "context": context, "pipeline": pipeline}
    if not model.config.experts:
        return tk.parallelize(model, mesh, data=[axis for axis in (data, expert) if axis], **shared)
    return tk.parallelize(model, mesh, data=data or (), expert=expert or data, **shared)


def forward_and_backward(model: Model, is_pipelined: bool) -> Callable[..., tuple[tk.Tensor, list[tk.nn.Routing]]]:
    """From a batch to its loss and, unless `is_pipelined`, its routings; with the gradients in `.grad`."""
    pipeline = tk.parallel.Pipeline(model, MICROBATCHES) if is_pipelined else None

    def step(ids: np.ndarray, labels: np.ndarray) -> tuple[tk.Tensor, list[tk.nn.Routing]]:
        routings: list[tk.nn.Routing] = []
        if pipeline is None:
            (loss := model.loss(ids, labels, routings)).backward()
            return loss, routings
        return pipeline(ids, labels), routings

    return step


def update_biases(model: Model, routings: list[tk.nn.Routing]) -> None:
    """For the architectures that balance their experts by a correction bias."""
    layers = [block.feed_forward for block in model.blocks if isinstance(block.feed_forward, tk.nn.MoE)]
    for layer, routing in zip(layers, routings, strict=bool(routings)):
        if layer.corr_bias is not None:
            layer.update_bias(routing, BIAS_RATE)


def learning_rate(step: int, steps: int) -> float:
    """A warm-up over the first twentieth, then a cosine down to a tenth of the peak."""
    warm_up = min(1, (step + 1) / max(steps / 20, 1))
    return PEAK_RATE * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def held_out_loss(model: Model, ids: np.ndarray, labels: np.ndarray) -> float:
    """Nats a byte, in evaluation mode: no token is dropped, and there is no auxiliary loss."""
    total = 0.0
    model.eval()
    with tk.no_grad():
        for start in range(0, len(ids), BATCH):
            rows = slice(start, start + BATCH)
            total += model.loss(ids[rows], labels[rows]).item() * ids[rows].size
    model.train()
    return total / ids.size

"""What sharding costs in one process: ``python benchmarks/mesh.py``.

It times an AdamW step at GPT-2 width on `cpu`, on one device and on 2x2 meshes. The runs take turns, so that a change
in the machine's speed hits them alike. Then it times the pricing of a 76-billion-parameter model on `meta`.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import toolkit as tk
from toolkit.devices.threads import THREADS
from toolkit.planner.compare import train_step

MEGATRON = {"tensor": "tp", "vocabulary": "tp"}
STRATEGIES: dict[str, dict[str, Any] | None] = {
    "one device": None,
    "data + tensor": {"data": "dp", "tensor": "tp"},
    "data + tensor + vocabulary": {"data": "dp", **MEGATRON},
    "data + tensor + vocabulary + sequence": {"data": "dp", **MEGATRON, "sequence": True},
    "sharded parameters + tensor + vocabulary": {"sharded_parameters": "dp", **MEGATRON},
}
LARGE = tk.nn.TransformerConfig(vocabulary=51200, context=2048, width=10240, layers=60, heads=80, recompute=True)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_steps(config: tk.nn.TransformerConfig, batch: int, rounds: int) -> None:
    ids, labels = np.random.default_rng(0).integers(config.vocabulary, size=(2, batch, config.context), dtype=np.int32)
    steps = {}
    for name, strategy in STRATEGIES.items():
        tk.seed(0)
        model = tk.nn.Transformer(config, device="cpu")
        if strategy:
            tk.parallelize(model, tk.Mesh({"dp": 2, "tp": 2}), **strategy)
        steps[name] = functools.partial(train_step, model, tk.nn.AdamW(model.parameters()), ids, labels)
        steps[name]()  # compiles
    times = np.array([[seconds(step) for step in steps.values()] for _ in range(rounds)])
    print(
        f"Width {config.width}, {config.layers} layers, vocabulary {config.vocabulary}, batch {batch} x "
        f"{config.context}, float32, {THREADS} threads; medians of {rounds} rounds\n"
    )
    print("| strategy on dp=2, tp=2 | ms a step | against one device | range |\n|---|---|---|---|")
    for name, own in zip(steps, times.T, strict=True):
        ratios = own / times[:, 0]
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(f"| {name} | {1000 * statistics.median(own):.0f} | {statistics.median(ratios):.2f}x | {spread} |")


def price_large_model(devices: int) -> None:
    model = tk.nn.Transformer(LARGE, tk.bfloat16, "meta")
    tk.parallelize(model, tk.Mesh({"dp": devices // 8, "tp": 8}), sharded_parameters="dp", sequence=True, **MEGATRON)
    ids = np.broadcast_to(np.int32(0), (devices, LARGE.context))
    tk.price(train_step, model, tk.nn.AdamW(model.parameters()), ids, ids)


def time_pricing() -> None:
    print("\n| devices | seconds to build, shard and price 76 billion parameters |\n|---|---|")
    for devices in (1024, 16, 131072):
        print(f"| {devices:,} | {seconds(functools.partial(price_large_model, devices)):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 4, "vocabulary": 50257, "batch": 4, "length": 256, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    sizes = {"vocabulary": options.vocabulary, "context": options.length, "layers": options.layers}
    time_steps(tk.nn.TransformerConfig(width=768, heads=12, **sizes), options.batch, options.rounds)
    time_pricing()


if __name__ == "__main__":
    main()

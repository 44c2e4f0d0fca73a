"""Overhead and memory of traced programs on `cpu`: ``python benchmarks/programs.py [--quick]``. Needs PyTorch.

Steps are timed in turn with PyTorch's, and each ratio is the median of those of the rounds.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as functional

import toolkit as tk
from toolkit.devices import get_device
from toolkit.devices.threads import THREADS

SMALL = {"vocabulary": 256, "context": 16, "width": 32, "layers": 2, "heads": 4}
GPT2 = {"vocabulary": 50257, "context": 1024, "width": 768, "layers": 12, "heads": 12}
QUICK = {"vocabulary": 2048, "context": 256, "width": 128, "layers": 12, "heads": 4}
STEPS_A_ROUND = 20
MEGABYTE = 1e6

Step = Callable[[], float]


def batch(sizes: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.random.default_rng(0).integers(sizes["vocabulary"], size=(1, sizes["context"] + 1))
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def new_model(sizes: dict[str, int], recompute: bool = False) -> tk.nn.Transformer:
    tk.seed(0)
    return tk.nn.Transformer(tk.nn.TransformerConfig(**sizes, recompute=recompute), device="cpu")


def our_step(wrap: Callable[..., Callable[..., tk.Tensor]]) -> Step:
    model = new_model(SMALL)
    optimizer = tk.nn.AdamW(model.parameters())
    ids, labels = (tk.tensor(each, device="cpu") for each in batch(SMALL))

    @wrap
    def train(ids: tk.Tensor, labels: tk.Tensor) -> tk.Tensor:
        optimizer.zero_grad()
        loss = model.loss(ids, labels)
        loss.backward()
        optimizer.step()
        return loss

    return lambda: train(ids, labels).item()


def torch_step(fused: bool) -> Step:
    """The same model from the same weights, as plain functions: `torch.nn.Module` calls would only slow it."""
    width, heads = SMALL["width"], SMALL["heads"]
    arrays = {name: value.numpy() for name, value in new_model(SMALL).named_parameters()}
    for name, array in arrays.items():
        if name.endswith(("qkv_weight", "out_weight")):
            arrays[name] = array.reshape(width, -1).T.copy()
    weights = {
        name: torch.tensor(array.reshape(-1) if name.endswith("bias") else array, requires_grad=True)
        for name, array in arrays.items()
    }
    optimizer = torch.optim.AdamW(weights.values(), fused=fused or None)
    ids, labels = map(torch.from_numpy, batch(SMALL))

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, (width,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x: torch.Tensor, prefix: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{prefix}weight"], weights[f"{prefix}bias"])

    def train() -> float:
        optimizer.zero_grad()
        x = functional.embedding(ids, weights["tokens.weight"]) + weights["positions"]
        for block in (f"blocks.{index}" for index in range(SMALL["layers"])):
            qkv = linear(norm(x, f"{block}.attention_norm"), f"{block}.attention.qkv_")
            q, k, v = qkv.view(*ids.shape, 3, heads, -1).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{block}.attention.out_")
            hidden = linear(norm(x, f"{block}.feed_forward_norm"), f"{block}.feed_forward.up.")
            x = x + linear(functional.gelu(hidden, approximate="tanh"), f"{block}.feed_forward.down.")
        logits = functional.linear(norm(x, "norm"), weights["tokens.weight"])
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return train


def report_overhead(rounds: int) -> None:
    steps = {
        "PyTorch eager": torch_step(fused=False),
        "PyTorch eager, fused AdamW": torch_step(fused=True),
        "eager": our_step(lambda function: function),
        "traced": our_step(tk.to_static),
        "replayed": our_step(tk.to_static(cuda_graph=True)),
    }
    losses = [[step() for _ in range(5)] for step in steps.values()]
    np.testing.assert_allclose(losses, [losses[0]] * len(steps), rtol=1e-4, equal_nan=False)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            start = time.perf_counter()
            for _ in range(STEPS_A_ROUND):
                step()
            seconds[name].append((time.perf_counter() - start) / STEPS_A_ROUND)

    print(f"A training step with AdamW, {SMALL}, {THREADS} threads\n")
    print("| step | ms | speed against PyTorch | against its fused AdamW |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        ratios = [statistics.median(np.divide(seconds[peer], times)) for peer in list(steps)[:2]]
        print(f"| {name} | {statistics.median(times) * 1e3:.2f} | {ratios[0]:.2f}x | {ratios[1]:.2f}x |")


def measure_memory(sizes: dict[str, int], traced: bool, recompute: bool) -> tuple[int, int]:
    """Bytes beyond the weights: what forward leaves for backward, and the peak of the two passes."""
    model, pool = new_model(sizes, recompute), get_device("cpu").pool
    loss_of = tk.to_static(model.loss) if traced else model.loss
    gc.collect()
    start = pool.peak_bytes = pool.bytes_in_use
    loss = loss_of(*batch(sizes))
    activations = pool.bytes_in_use - start
    loss.backward()
    return activations, pool.peak_bytes - start


def report_memory(sizes: dict[str, int]) -> None:
    print(f"\nMemory of forward and backward beyond the weights, {sizes}\n")
    print("| step | activations, MB | against eager | peak with gradients, MB | against eager |\n|---|--:|--:|--:|--:|")
    cases = {"eager": (False, False), "traced": (True, False), "traced, recompute": (True, True)}
    found = {name: measure_memory(sizes, *options) for name, options in cases.items()}
    for name, pair in found.items():
        cells = (
            f"{size / MEGABYTE:,.1f} | {size / eager:.3f}" for size, eager in zip(pair, found["eager"], strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


def report_growth(steps: int) -> None:
    print(f"\nGrowth over {steps:,} steps after warm-up\n\n| step | device bytes | Python heap bytes |\n|---|--:|--:|")
    for name, is_graph in (("traced", False), ("replayed", True)):
        step, readings = our_step(tk.to_static(cuda_graph=is_graph)), []
        tracemalloc.start()
        for count in (50, steps):
            for _ in range(count):
                step()
            gc.collect()
            readings.append((get_device("cpu").pool.bytes_in_use, tracemalloc.get_traced_memory()[0]))
        tracemalloc.stop()
        print(f"| {name} | {readings[1][0] - readings[0][0]:,} | {readings[1][1] - readings[0][1]:,} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and a small model in place of GPT-2")
    quick = parser.parse_args().quick
    torch.set_num_threads(THREADS)
    report_overhead(rounds=7 if quick else 50)
    report_memory(QUICK if quick else GPT2)
    report_growth(100 if quick else 1000)


if __name__ == "__main__":
    main()

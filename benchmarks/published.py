"""Prices the published runs of `data/published_runs.toml`, and prints each estimate beside the measured step."""

import tomllib
from pathlib import Path
from typing import Any

import toolkit as tk
from toolkit.planner.pricing import Price

RUNS = tomllib.loads((Path(__file__).parents[1] / "data" / "published_runs.toml").read_text("utf-8"))
LENGTH, VOCABULARY = 2048, 51200


def megatron_config(run: dict[str, Any]) -> tk.nn.TransformerConfig:
    sizes = {name: run[name] for name in ("width", "layers", "heads")}
    return tk.nn.TransformerConfig(vocabulary=VOCABULARY, context=LENGTH, recompute=True, **sizes)


def megatron(run: dict[str, Any], hardware: Any = "a100") -> tuple[float, Price]:
    """The measured seconds, by the paper's count of operations, and the price."""
    width, layers, replicas = run["width"], run["layers"], run["devices"] // (run["tensor"] * run["pipeline"])
    mesh = tk.Mesh({"pp": run["pipeline"], "dp": replicas, "tp": run["tensor"]})
    model = tk.nn.Transformer(megatron_config(run), tk.float16, "meta")
    tk.parallelize(model, mesh, data="dp", tensor="tp", vocabulary="tp", pipeline="pp")
    per_token = 96 * layers * width**2 * (1 + LENGTH / (6 * width) + VOCABULARY / (16 * layers * width))
    seconds = run["batch"] * LENGTH * per_token / (run["devices"] * run["teraflops"] * 1e12)
    return seconds, tk.price_training(
        model, run["batch"], LENGTH, run["batch"] // (replicas * run["microbatch"]), hardware
    )


def sharded(run: dict[str, Any], hardware: Any = "a100") -> tuple[float, Price]:
    like_gpt = {"vocabulary": 50368, "norm": "layer", "activation": "gelu", "positions": "learned"}
    names = ("width", "layers", "heads", "kv_heads", "hidden", "vocabulary", "recompute")
    settings = {"tie_embeddings": False} if "hidden" in run else like_gpt
    config = tk.models.DecoderConfig(
        context=run["length"], **settings, **{name: run[name] for name in names if name in run}
    )
    model = tk.models.Decoder(config, tk.bfloat16, "meta")
    tk.parallelize(model, tk.Mesh({"dp": run["devices"]}), sharded_parameters="dp")
    rows = run["microbatch"] * run["microbatches"]
    price = tk.price_training(
        model, rows * run["devices"], run["length"], run["microbatches"], hardware, reduce_each=True
    )
    return rows * run["length"] / run["tokens"], price


def main() -> None:
    print("| run | measured | estimated | error | memory |\n|---|--:|--:|--:|--:|")
    for priced in megatron, sharded:
        for run in RUNS[priced.__name__]:
            seconds, price = priced(run)
            times = f"{seconds:.3g} s | {price.estimated_seconds:.3g} s | {price.estimated_seconds / seconds - 1:+.1%}"
            print(f"| {run['name']} | {times} | {price.memory_per_device / 1e9:.0f} GB |", flush=True)


if __name__ == "__main__":
    main()

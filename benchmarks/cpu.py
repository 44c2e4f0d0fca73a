"""float32 forward plus backward on `cpu`, against PyTorch, JAX and Paddle: ``python benchmarks/cpu.py``.

Each library has a process of its own, since their thread pools fight, and they take turns. Results are compared before
anything is timed. On glibc the peers keep freed memory, as our pool does, so that they are not charged for page faults.

In each round, a library's time is the least of all its formulations. A shared machine's speed can double for a moment,
so ratios are taken within a round, against that round's fastest peer. The table gives medians over the rounds.

A floor is a workload's bytes at the best copy rate of any library, or its FLOPs at the best matmul rate, in the same
round.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.util
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from agreement import worst_error
from cpu_workloads import inputs, work

KEEP_HEAP = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
)
MODULES = {"ours": "ours", "torch": "with_torch", "compile": "with_torch", "jax": "with_jax", "paddle": "with_paddle"}
SAMPLE_STRIDE, TOLERANCE = 97, 1e-3


class Workload(NamedTuple):
    label: str
    target: float | None
    """How many times faster than the fastest peer we mean to be."""
    least: work.Work | None
    compiles: bool = True


WORKLOADS = {
    "layer_norm": Workload("layer norm", 1.5, work.LAYER_NORM),
    "rms_norm": Workload("RMSNorm", 1.5, work.LAYER_NORM),
    "swiglu": Workload("SwiGLU", 1.5, work.SWIGLU),
    "attention": Workload("causal attention", 3, work.ATTENTION),
    "block": Workload("attention block", 1.7, work.BLOCK),
    "block_with_dropout": Workload("attention block, dropout 0.1", 2.3, work.BLOCK),
    "mixture": Workload("MoE dispatch and combine; peers are given the routing", 1.5, work.MIXTURE),
    "routed_mixture": Workload("MoE dispatch and combine, with routing", None, work.MIXTURE),
    "dense_embedding": Workload("embedding, dense gradient", 2, work.DENSE_EMBEDDING),
    "sparse_embedding": Workload("embedding, merged sparse gradient", 1.3, work.SPARSE_EMBEDDING, compiles=False),
    "gpt2": Workload("distilgpt2 AdamW step, batch 4 x 256", 1.5, work.GPT2, compiles=False),
    "dropless": Workload("dropless layer, top-8 of 64 experts", 1.5, work.DROPLESS, compiles=False),
    "smollm2": Workload("SmolLM2-135M AdamW step, batch 4 x 256", 1.2, work.SMOLLM2, compiles=False),
    "decoding": Workload("SmolLM2-135M, 128 greedy tokens", 1.5, work.DECODING, compiles=False),
    "matmul": Workload("ceiling: matmul 2048 x 768 x 2304, forward only", None, None, compiles=False),
    "copy": Workload("ceiling: a copy of 256 MiB", None, None, compiles=False),
}
_steps: dict[str, dict[str, Any]] = {}  # in a worker: the formulations of the current workload and of its ceiling


def _prepare(library: str, workload: str, is_ceiling: bool = False) -> dict[str, list[np.ndarray]]:
    """In a worker: build the steps, run each once, and return a sample of its results."""
    module: Any = importlib.import_module(f"cpu_workloads.{MODULES[library]}")
    if library == "compile":
        module.wrap = functools.partial(module.torch.compile, dynamic=False)
    if not is_ceiling:
        _steps.clear()
    if library == "compile" and not WORKLOADS[workload].compiles:
        return {}
    steps = module.block(inputs.DROPOUT) if workload == "block_with_dropout" else getattr(module, workload, dict)()
    _steps[workload] = steps
    return {
        name: [module.to_numpy(workload, value).ravel()[::SAMPLE_STRIDE].copy() for value in step()]
        for name, step in steps.items()
    }


def _least_seconds(workload: str, budget: float) -> float:
    """In a worker: the best time of any formulation, each run for `budget` seconds."""
    times = []
    for step in _steps[workload].values():
        end = time.perf_counter() + budget
        while (start := time.perf_counter()) < end:
            step()
            times.append(time.perf_counter() - start)
    time.sleep(0.05)  # let spinning threads go to sleep before the next library's turn
    return min(times)


def _check_agreement(workload: str, results: dict[str, dict[str, list[np.ndarray]]]) -> None:
    for library, formulations in results.items():
        for name, found in formulations.items():
            for ours, theirs in zip(results["ours"]["public"], found, strict=True):
                if workload == "block_with_dropout":  # the masks differ, so only magnitudes can agree
                    agrees = ours.size < 1000 or abs(ours.std() / theirs.std() - 1) < 0.1
                else:
                    agrees = worst_error(ours, theirs) <= TOLERANCE
                if not agrees:
                    raise SystemExit(f"{workload}: our results differ from those of {library} ({name})")


def _measure(workers: dict[str, ProcessPoolExecutor], workload: str, rounds: int, budget: float) -> str:
    results = {library: worker.submit(_prepare, library, workload).result() for library, worker in workers.items()}
    _check_agreement(workload, results)
    label, target, least, _ = WORKLOADS[workload]
    turns = [(library, workload) for library in workers if results[library]]
    if least:
        ready = (
            name for name, worker in workers.items() if worker.submit(_prepare, name, least.ceiling, True).result()
        )
        turns += [(library, least.ceiling) for library in ready]
    seconds = np.array(
        [[workers[name].submit(_least_seconds, timed, budget).result() for name, timed in turns] for _ in range(rounds)]
    )

    times = {library: column for (library, timed), column in zip(turns, seconds.T, strict=True) if timed == workload}
    peers = [column for library, column in times.items() if library != "ours"]
    ratios = np.min(peers or [np.nan], axis=0) / times["ours"]
    ratio = np.median(ratios)
    cells = [f"{1000 * np.median(times[library]):.1f}" if library in times else "" for library in workers]
    cells += [f"{ratio:.2f}x", f"{ratios.min():.2f} to {ratios.max():.2f}"]
    cells += ["" if target is None else f"{target}x, {'met' if ratio >= target else 'missed'}"]
    if least:
        floors = least.share * seconds[:, len(times) :].min(axis=1)
        cells.append(f"{np.median(times['ours'] / floors):.2f}x")
    return f"| {' | '.join([label, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=list(MODULES)[1:], default=list(MODULES)[1:])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each formulation in each round")
    options = parser.parse_args()
    for peer in options.peers:
        if not importlib.util.find_spec(MODULES[peer].removeprefix("with_")):
            parser.error(f'{peer} is not installed: pip install -e ".[peers]" jax, or leave it out of --peers')

    workers = {}
    for library in ["ours", *options.peers]:
        workers[library] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        workers[library].submit(int).result()  # starts it now: ours before the allocator is changed, the peers after
        os.environ["GLIBC_TUNABLES"] = KEEP_HEAP
    print(f"| workload, in ms | {' | '.join(workers)} | against the fastest peer | range | target | over the floor |")
    print("|---" + "|--:" * (len(workers) + 2) + "|---|--:|")
    for workload in options.only:
        print(_measure(workers, workload, options.rounds, options.seconds), flush=True)


if __name__ == "__main__":
    main()

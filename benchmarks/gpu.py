"""Checks and times every kernel family and two training steps on a GPU, beside PyTorch: ``python benchmarks/gpu.py``.

Forward and backward are timed apart, by CUDA events and without Python's share; a step includes it, and `launch` is
nothing else. "Against PyTorch" is its time over ours. The error is the worst element's, as a share of what is allowed.
Run ``python -m toolkit tune`` first, or only the portable kernels are used.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from typing import Any

from gpu_workloads.bench import WORKLOADS
from gpu_workloads.steps import MODELS

from toolkit.tuning.child import HOST_TIME_LIMIT, Child, ChildError

HEADING = (
    "| workload | | variant | ms | rate | of the ceiling | against PyTorch | aim on an H100 | error |\n"
    "|---|---|---|--:|--:|--:|---|---|---|"
)
COPY_AIM = 0.9
PEER_AIMS = {"cuBLAS": 0.95, "flash": 1.3}


def aim_of(row: dict[str, Any], share: float | None) -> str:
    speeds = {peer: seconds / row["seconds"] for peer, seconds in row["peers"].items()}
    compiled = [speed for peer, speed in speeds.items() if peer.startswith("compiled")]
    if row.get("bytes") and share is not None:
        aim, is_met = f"{COPY_AIM:.0%} of copy", share >= COPY_AIM
    elif peer := next((peer for peer in PEER_AIMS if peer in speeds), None):
        aim, is_met = f"{PEER_AIMS[peer]}x {peer}", speeds[peer] >= PEER_AIMS[peer]
    elif row["part"] == "replayed" and compiled:
        aim, is_met = "1x compiled", min(compiled) >= 1
    else:
        return ""
    return f"{aim}: {'met' if is_met else 'MISSED'}"


def is_wrong(row: dict[str, Any]) -> bool:
    return row["error"] is not None and not row["error"] <= 1


def format_row(name: str, row: dict[str, Any], ceilings: dict[str, float], has_aims: bool) -> str:
    seconds, rate, share = row["seconds"], "", None
    for unit, scale, label in ("bytes", 1e9, "GB/s"), ("flops", 1e12, "TFLOP/s"), ("tokens", 1e3, "k tokens/s"):
        if row.get(unit):
            rate = f"{row[unit] / seconds / scale:,.1f} {label}"
            share = row[unit] / seconds / ceilings[unit] if unit in ceilings else None
    cells = [
        name,
        row["part"],
        ", ".join(row["variants"]),
        f"{1000 * seconds:.4f}",
        rate,
        "" if share is None else f"{share:.0%}",
        ", ".join(f"{theirs / seconds:.2f}x {peer}" for peer, theirs in row["peers"].items()),
        aim_of(row, share) if has_aims else "",
        "" if row["error"] is None else f"{row['error']:.2f} {'WRONG' if is_wrong(row) else 'ok'}",
    ]
    return f"| {' | '.join(cells)} |"


def family_and_variant(text: str) -> list[str]:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"got {text!r}, wanted FAMILY=VARIANT, such as matmul=portable")
    return text.split("=", 1)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"run the workloads whose names hold one: {'; '.join(WORKLOADS)}")
    parser.add_argument(
        "--small",
        action="store_true",
        help="tiny sizes, on the emulator if there is no GPU: only a test of this script",
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), help="default: bfloat16, but float16 on sm_75")
    parser.add_argument(
        "--use",
        action="append",
        default=[],
        type=family_and_variant,
        metavar="FAMILY=VARIANT",
        help="force a variant wherever it supports the call",
    )
    parser.add_argument("--module", action="append", default=[], metavar="NAME", help="import it before any workload")
    return parser


def run(names: list[str], settings: dict[str, Any], modules: list[str]) -> int:
    """A fault spoils a process's GPU for good, so the work is a child's, which a failure replaces."""
    failures, notes, ceilings = 0, [], {}
    with contextlib.closing(Child("gpu_workloads.bench:Server", modules, HOST_TIME_LIMIT)) as child:
        print(child.ask("describe", settings))
        try:
            ceilings = child.ask("ceilings", settings)
            print(f"Ceilings: {ceilings['bytes'] / 1e9:,.1f} GB/s copied, {ceilings['flops'] / 1e12:,.1f} TFLOP/s.")
        except ChildError as error:
            failures, notes = 1, [f"the ceilings FAILED: {error}"]
        print(f"\n{HEADING}", flush=True)
        for name in names:
            if name in MODELS and not settings["small"]:
                child.stop()  # a step needs the memory that both libraries' pools hold
            try:
                found = child.ask("measure", settings, name)
            except ChildError as error:
                failures += 1
                print(f"| {name} | | | | | | | | FAILED |", flush=True)
                notes.append(f"{name} FAILED{f' in {error.culprit}' if error.culprit else ''}: {error}")
                continue
            failures += sum(map(is_wrong, found["rows"]))
            notes += [f"{name}: {note}" for note in found["notes"]]
            print(
                "\n".join(format_row(name, row, ceilings, not settings["small"]) for row in found["rows"]), flush=True
            )
    print("".join(f"\n- {note}" for note in notes))
    return 1 if failures else 0


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    matches = {word: [name for name in WORKLOADS if word.lower() in name.lower()] for word in options.words or [""]}
    if unknown := [word for word, names in matches.items() if not names]:
        parser.error(f"no workload's name holds {unknown[0]!r}; they are: {'; '.join(WORKLOADS)}")
    names = [name for name in WORKLOADS if any(name in found for found in matches.values())]
    try:
        return run(names, {"small": options.small, "dtype": options.dtype, "use": options.use}, options.module)
    except ChildError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())

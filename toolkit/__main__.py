"""The command line: ``python -m toolkit demo``, ``generate``, ``tune`` and ``doctor``."""

from __future__ import annotations

import argparse
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.demo.doctor import run_doctor
from toolkit.demo.families import SMALL
from toolkit.demo.generate import TOKENS, run_generate
from toolkit.demo.run import STEPS, STEPS_ON_EMULATOR, Demo
from toolkit.demo.training import MESH_AXES
from toolkit.machine import started_as_ranks
from toolkit.sharding import Mesh
from toolkit.tuning.tuner import TIME_LIMIT, tune

MAX_DEVICES = 64


def _mesh_axes(text: str) -> dict[str, int]:
    axes: dict[str, int] = {}
    for entry in text.split(","):
        name, _, size = (part.strip() for part in entry.partition("="))
        if name not in MESH_AXES or name in axes or not size.isdecimal() or int(size) < 1:
            raise argparse.ArgumentTypeError(
                f"got {entry!r}, wanted NAME=SIZE as in dp=2,tp=2: each of {', '.join(MESH_AXES)} at most once, "
                "with a size of at least 1"
            )
        axes[name] = int(size)
    if math.prod(axes.values()) > MAX_DEVICES:
        raise argparse.ArgumentTypeError(f"got {math.prod(axes.values())} devices, wanted at most {MAX_DEVICES}")
    return axes


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, wanted a whole number of at least 1")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"got {text!r}, wanted a whole number of at least 0")
    return int(text)


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"got {text!r}, wanted a number of at least 0")
    return float(text)


def _add_tune(commands: Any) -> None:
    about = "test and time each kernel variant on this GPU, and remember the fastest"
    command = commands.add_parser("tune", help=about, description=about)
    command.add_argument("families", nargs="*", metavar="FAMILY", help="such as matmul or attention; default: all")
    command.add_argument(
        "--module", action="append", default=[], metavar="NAME", help="import it first, for the variants it declares"
    )
    command.add_argument(
        "--time-limit",
        type=float,
        default=TIME_LIMIT,
        metavar="SECONDS",
        help="after which a running kernel counts as hung; default: %(default)g",
    )


def _run_tune(options: argparse.Namespace) -> int:
    try:
        return int(bool(tune(*options.families, modules=options.module, time_limit=options.time_limit)))
    except (OSError, RuntimeError, ValueError) as error:
        print(f"python -m toolkit tune: error: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m toolkit", description="Numba-CUDA transformer kernels on a mesh.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which devices work, and what to install for the others")
    about = "train a small mixture-of-experts transformer on a mesh, and check its first step"
    demo = commands.add_parser("demo", help=about, description=about)
    about = "have a pretrained GPT-2, Llama, Mixtral, ERNIE 4.5 MoE or DeepSeek-V3 continue a prompt"
    generate = commands.add_parser("generate", help=about, description=about)
    _add_tune(commands)
    for command in demo, generate:
        command.add_argument(
            "--device", choices=("cpu", "emulator", "cuda"), help="default: cuda if there is a GPU, else cpu"
        )
    generate.add_argument("model", help="a folder, or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct")
    generate.add_argument("prompt")
    generate.add_argument("--chat", action="store_true", help="answer the prompt, through the model's chat template")
    generate.add_argument(
        "--tokens", type=_step_count, default=TOKENS, metavar="N", help="at most; default: %(default)s"
    )
    generate.add_argument(
        "--temperature", type=_temperature, default=0.0, metavar="T", help="default: 0, the likeliest token"
    )
    generate.add_argument("--seed", type=_seed, default=0, metavar="N", help="default: %(default)s")

    demo.add_argument(
        "--model", choices=list(SMALL), help="a published architecture, in small; default: nn.Transformer"
    )
    splits = "; ".join(f"{name} splits {what}" for name, what in MESH_AXES.items())
    demo.add_argument("--mesh", type=_mesh_axes, default="dp=2,tp=2", help=f"default: %(default)s. {splits}")
    demo.add_argument(
        "--steps", type=_step_count, metavar="N", help=f"default: {STEPS}; {STEPS_ON_EMULATOR} on the emulator"
    )
    demo.add_argument("--text", type=Path, metavar="FILE", help="a plain text file; default: Newton's Opticks")
    demo.add_argument(
        "--encoding", metavar="NAME", help="of FILE, such as cp1251; default: UTF-8, or what a byte order mark says"
    )
    demo.add_argument(
        "--out", type=Path, metavar="DIR", default="demo-output", help="for the figure; default: %(default)s"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the sample may hold what this terminal cannot encode
    if options.command == "doctor":
        return run_doctor()
    if options.command == "tune":
        return _run_tune(options)
    if options.command == "generate":
        settings = options.tokens, options.temperature, options.seed, options.device, options.chat
        try:
            return run_generate(options.model, options.prompt, *settings)
        except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
            print(f"python -m toolkit generate: error: {error}", file=sys.stderr)
            return 2
    if options.encoding is not None and options.text is None:
        parser.error("argument --encoding: it describes the file of --text, and none was given")
    comm = "mpi" if started_as_ranks() else "local"
    try:
        mesh = Mesh(options.mesh, comm)
        demo = Demo(options.device, mesh, options.steps, options.text, options.out, options.encoding, options.model)
    except (ValueError, RuntimeError) as error:
        print(f"python -m toolkit demo: error: {error}", file=sys.stderr)
        return 2
    return demo.run()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

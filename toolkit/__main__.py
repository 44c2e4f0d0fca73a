"""The command line: ``python -m toolkit demo`` and ``python -m toolkit doctor``."""

from __future__ import annotations

import argparse
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.demo.doctor import run_doctor
from toolkit.demo.run import STEPS, STEPS_ON_EMULATOR, Demo
from toolkit.demo.training import MESH_AXES
from toolkit.machine import started_as_ranks
from toolkit.sharding import Mesh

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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m toolkit", description="Numba-CUDA transformer kernels on a mesh.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which devices work, and what to install for the others")
    about = "train a small mixture-of-experts transformer on a mesh, and check its first step"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--device", choices=("cpu", "emulator", "cuda"), help="default: cuda if there is a GPU, else cpu")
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
    if options.encoding is not None and options.text is None:
        parser.error("argument --encoding: it describes the file of --text, and none was given")
    comm = "mpi" if started_as_ranks() else "local"
    try:
        demo = Demo(
            options.device, Mesh(options.mesh, comm), options.steps, options.text, options.out, options.encoding
        )
    except (ValueError, RuntimeError) as error:
        print(f"python -m toolkit demo: error: {error}", file=sys.stderr)
        return 2
    return demo.run()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

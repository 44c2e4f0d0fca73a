"""Starts an MPI job whose ranks are all on this machine, and talk only over its loopback and shared memory."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
# The ranks use shared memory. The launcher cannot be kept to the loopback, but with one host it connects to nothing.
_OPEN_MPI_OPTIONS = [
    *("--host", "localhost", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
]
_LOCAL_TRANSPORTS = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def _mpiexec() -> list[str]:
    """The command, or none: MPICH's, unless MPI4PY_LIBMPI names the library of an Open MPI 5."""
    library = Path(os.environ.get("MPI4PY_LIBMPI", ""))
    if library.is_file() and (programs := library.parent.parent / "bin").joinpath("ompi_info").exists():
        return [str(programs / "mpiexec"), *_OPEN_MPI_OPTIONS, *["--allow-run-as-root"] * (os.geteuid() == 0)]
    hydra = shutil.which("mpiexec.hydra", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    return [hydra, *_LOOPBACK] if hydra else []


def mpi_problem() -> str | None:
    """Why `run_ranks` cannot work here, or None if it can."""
    return (
        None
        if _mpiexec() and importlib.util.find_spec("mpi4py")
        else "it needs mpi4py and MPICH: install the mpi extra"
    )


def run_ranks(
    count: int,
    *arguments: object,
    seconds: float = 900,
    folder: Path | None = None,
    variables: Mapping[str, str | None] | None = None,
) -> tuple[int, str]:
    """The exit status and output of ``mpiexec -n count python *arguments``. A job that hangs is ended.

    `variables` are added to the environment, or with None taken out of it.
    """
    if problem := mpi_problem():
        raise RuntimeError(f"cannot start ranks: {problem}")
    # Each rank works out its own share of the cores.
    environment = {**os.environ, "NUMBA_NUM_THREADS": None, **_LOCAL_TRANSPORTS, **(variables or {})}
    with subprocess.Popen(
        [*_mpiexec(), "-n", str(count), sys.executable, *map(str, arguments)],
        cwd=folder,
        env={name: value for name, value in environment.items() if value is not None},
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as job:
        try:
            output = job.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            job.terminate()
            raise TimeoutError(f"the job still ran after {seconds} s:\n{job.communicate()[0]}") from None
        finally:
            job.terminate()  # also on Ctrl-C; mpiexec passes the signal on to its ranks
    return job.returncode, output

"""Starts MPI jobs on this machine's loopback, and gives tests the kind of mesh that suits how they were started."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import toolkit as tk
from toolkit.machine import started_as_ranks

ROOT = Path(__file__).parents[2]
COMM = "mpi" if started_as_ranks() else "local"
MPIEXEC = shutil.which("mpiexec.hydra", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
LOCAL_TRANSPORTS = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}

needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and MPICH: install the mpi extra"
)


def mesh_of_four(**axes):
    """In this process, or over the four ranks of the job."""
    return tk.Mesh(axes, comm=COMM)


def run_ranks(count, *arguments, seconds=120):
    """``mpiexec -n count python *arguments``. A job that hangs is ended, and fails the test."""
    ours = ("PYTEST_", "NUMBA_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {**LOCAL_TRANSPORTS, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # plugins are slow to import
    command = [MPIEXEC, *LOOPBACK, "-n", str(count), sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as job:
        try:
            output = job.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # mpiexec passes the signal on to its ranks
            pytest.fail(f"the job still ran after {seconds} s:\n{job.communicate()[0]}")
    return job.returncode, output

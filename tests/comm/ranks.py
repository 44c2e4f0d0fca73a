"""Starts MPI jobs on this machine's loopback, and gives tests the kind of mesh that suits how they were started."""

import os
import sys
from pathlib import Path

import pytest

import toolkit as tk
from toolkit.demo import ranks
from toolkit.machine import started_as_ranks

ROOT = Path(__file__).parents[2]
COMM = "mpi" if started_as_ranks() else "local"
ON_NCCL = COMM == "mpi" and "tests.comm.on_nccl" in sys.argv

under_mpi = pytest.mark.skipif(COMM != "mpi", reason="runs in the job that test_under_mpi.py starts")
needs_mpi = pytest.mark.skipif(bool(ranks.mpi_problem()), reason=str(ranks.mpi_problem()))


def mesh_of_four(**axes):
    """In this process, or over the four ranks of the job."""
    return tk.Mesh(axes, comm=COMM)


def run_ranks(count, *arguments, seconds=120):
    """``mpiexec -n count python *arguments``. A job that hangs is ended, and fails the test."""
    variables = {name: None for name in os.environ if name.startswith("PYTEST_")}  # they describe this process
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # plugins are slow to import
    variables["PY_COLORS"] = "0"  # Open MPI gives each rank a terminal
    return ranks.run_ranks(count, *arguments, seconds=seconds, folder=ROOT, variables=variables)

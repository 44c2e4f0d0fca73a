"""Runs tests on four ranks with the NCCL back end, over the stand-ins for nccl4py and the driver:

    python -m tests.comm.on_nccl tests/sharding/test_hard_cases.py -k embedding

In those ranks `"cpu"` and the default device are the stand-in GPU too, so a test needs no change but `mesh_of_four`.
"""

import atexit
import contextlib
import os
import sys


def install(gpus=None):
    """In each rank, before its first mesh."""
    from mpi4py import MPI

    from tests.comm import fake_nccl
    from tests.devices.async_gpu import AsyncGpu
    from tests.devices.fake_gpu import fake_gpu
    from toolkit import devices
    from toolkit.comm import mpi
    from toolkit.comm.job import Job
    from toolkit.devices import gpu_probe

    installed = contextlib.ExitStack()
    atexit.register(installed.close)  # after the job's last steps, which need the GPU
    gpu = installed.enter_context(fake_gpu(gpus or MPI.COMM_WORLD.size, kind=AsyncGpu))
    fake_nccl.gpu, fake_nccl.world, sys.modules["nccl.core"] = gpu, MPI.COMM_WORLD.Dup(), fake_nccl
    gpu_probe.missing_gpu = lambda: None
    os.environ["TOOLKIT_COMM_BACKEND"] = "nccl"
    host, wait_until = devices.get_device("cpu"), Job.wait_until
    devices._devices["cpu"], mpi.get_device = devices.get_device("cuda"), lambda name: host
    # A GPU goes on while its host waits for another rank.
    Job.wait_until = lambda job, is_done, *rest: wait_until(job, lambda: is_done() or _run_queued(gpu), *rest)
    return gpu


def _run_queued(gpu):
    while gpu.progress():
        pass


def pytest_configure():
    install()


def run_on_nccl(*arguments, seconds=600, count=4):
    from tests.comm.ranks import run_ranks

    options = ["-q", "-p", "no:cacheprovider", "-p", "tests.comm.on_nccl"]
    return run_ranks(count, "-m", "pytest", *options, *arguments, seconds=seconds)


if __name__ == "__main__":
    status, output = run_on_nccl("-x", *sys.argv[1:], seconds=3600)
    print(output)
    sys.exit(status)

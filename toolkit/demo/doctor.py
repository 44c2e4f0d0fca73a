"""Says which devices work here, by running a kernel on each, and what to install for the others."""

from __future__ import annotations

import platform
from importlib import metadata

import toolkit as tk
from toolkit.comm.backends import cuda_uses_nccl, has_nccl4py
from toolkit.comm.job import job
from toolkit.comm.launcher import library_name
from toolkit.comm.nccl_library import load_nccl
from toolkit.devices import NAMES, default_device, device_problem, get_device
from toolkit.devices.threads import THREADS
from toolkit.jit.cache import cache_dir
from toolkit.machine import started_as_ranks


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _try_device(name: str) -> str:
    """Raises if the device gives a wrong answer."""
    doubled = tk.tensor([1.0, 2.0, 3.0, 4.0], device=name) * 2
    if name == "meta":
        return "shapes and placements only"
    if doubled.tolist() != [2, 4, 6, 8]:
        raise RuntimeError(f"a test kernel doubled 1, 2, 3, 4 to {doubled.tolist()}")
    if name == "cpu":
        return f"{THREADS} thread{'s' * (THREADS > 1)}"
    target = get_device(name).target  # type: ignore[attr-defined]
    if name == "cuda":
        return f"{target.architecture}, {target.multiprocessors} multiprocessors"
    return f"runs the CUDA kernels' PTX for {target.architecture} on the CPU"


def _try_nccl() -> str:
    """Raises if NCCL would be used and cannot be. Under a launcher, the ranks add their numbers with it."""
    if not cuda_uses_nccl():
        why = "TOOLKIT_COMM_BACKEND is mpi" if has_nccl4py() else "the nccl extra is not installed"
        return f"not used: {why}, so collectives on cuda go through host memory"
    version = f"NCCL {load_nccl().get_version().libnccl.version}"
    if not started_as_ranks() or device_problem("cuda"):
        return f"installed ({version}); on a GPU for each rank, `mpiexec -n 2 python -m toolkit doctor` tries it"
    mesh = tk.Mesh({"ranks": job().size}, comm="mpi")
    total = tk.from_local([float(rank + 1) for rank in range(mesh.size)], mesh, [tk.Partial()], device="cuda").item()
    if total != sum(range(mesh.size + 1)):
        raise RuntimeError(f"an all-reduce added 1 to {mesh.size} to {total}")
    return f"works ({version}, an all-reduce over {mesh.size} GPUs)"


def run_doctor() -> int:
    """The exit status is 1 if a device or NCCL should work and does not, or if a launcher's ranks form no MPI job."""
    print(", ".join([f"Python {platform.python_version()}", *map(_version, ("numpy", "numba", "numba-cuda"))]))
    status = 0
    for name in NAMES:
        try:
            problem = device_problem(name)
            verdict = f"not available: {problem}" if problem else f"works ({_try_device(name)})"
        except Exception as error:  # whatever is broken, the other devices still get their line
            verdict, status = f"BROKEN: {type(error).__name__}: {error}", 1
        print(f"{name:9} {verdict}")
    if started_as_ranks():
        try:
            verdict = f"works (rank {job().rank} of {job().size}, {library_name(job().MPI)})"
        except RuntimeError as error:
            verdict, status = f"BROKEN: {error}", 1
        print(f"{'mpi':9} {verdict}")
    try:
        verdict = _try_nccl()
    except Exception as error:
        verdict, status = f"BROKEN: {error}", 1
    print(f"{'nccl':9} {verdict}")
    folder = cache_dir("cpu")
    print(f"default device: {default_device()}")
    print(f"compiled kernels: {folder.parent if folder else 'not kept; set TOOLKIT_CACHE_DIR to a writable folder'}")
    return status

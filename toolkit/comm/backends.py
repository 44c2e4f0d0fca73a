"""Chooses the back end for a device under MPI, as the environment and the installed packages say."""

from __future__ import annotations

import functools
import os
from importlib import metadata

from toolkit.comm.mpi import MpiGroup
from toolkit.comm.process_group import ProcessGroup
from toolkit.devices.base import Device


def _setting(variable: str, *choices: str) -> str:
    if (value := os.environ.get(variable, "")) not in ("", *choices):
        raise ValueError(f"{variable}: got {value!r}, wanted {' or '.join(choices)}")
    return value


@functools.cache
def has_nccl4py() -> bool:
    return any(metadata.distributions(name="nccl4py"))  # any folder called nccl would import


def cuda_uses_nccl() -> bool:
    chosen = _setting("TOOLKIT_COMM_BACKEND", "nccl", "mpi")
    return chosen == "nccl" or (not chosen and has_nccl4py())


def uses_nccl(device: Device) -> bool:
    return cuda_uses_nccl() and device.name == "cuda"


def checks_agreement(device: Device) -> bool:
    """MPI waits for the host anyway. With NCCL the check would drain the GPU before each collective."""
    return _setting("TOOLKIT_COMM_CHECK", "0", "1") == "1" or not uses_nccl(device)


def backend(device: Device) -> type[ProcessGroup]:
    if not uses_nccl(device):
        return MpiGroup
    from toolkit.comm.nccl import NcclGroup  # it imports the driver's bindings

    return NcclGroup


@functools.cache
def process_group(kind: type[ProcessGroup], members: tuple[int, ...]) -> ProcessGroup:
    """Meshes with the same members share it."""
    return kind(members)

"""Where arrays live and kernels run: `cuda`, `emulator`, `cpu` and `meta`."""

from __future__ import annotations

import functools
import re
import threading
import warnings

from toolkit import interrupts
from toolkit.devices.base import Device, MetaDevice
from toolkit.jit import compiling
from toolkit.jit.target import HOPPER

NAMES = ("cuda", "emulator", "cpu", "meta")
_EMULATOR = re.compile(r"emulator(?::sm_(75|80|86|89|90|90a|100|120))?")
_devices: dict[str, Device] = {}
_opening = threading.RLock()


def get_device(name: str | None = None) -> Device:
    """The device of that name, opened on first use. ``"emulator:sm_75"`` picks the compute capability."""
    if name is None:
        name = default_device()
    if name == "emulator:sm_80":
        name = "emulator"
    with _opening:
        if not isinstance(name, str) or name not in _devices:
            with interrupts.deferred():  # opening imports Numba
                _devices[name] = _open(name)
        return _devices[name]


@functools.cache
def default_device() -> str:
    """`cuda` where a GPU and NVIDIA's compiler work, else `cpu`."""
    problem = device_problem("cuda")
    from toolkit.devices.gpu_probe import has_gpu

    if problem and has_gpu():
        warnings.warn(f"the GPU cannot be used, so the default device is 'cpu': {problem}", stacklevel=2)
    return "cpu" if problem else "cuda"


def device_problem(name: str) -> str | None:
    """Why a device cannot be used here and what to do about it, or None if it can."""
    if name == "cuda":
        with interrupts.deferred():
            from toolkit.devices.gpu_probe import missing_gpu

            return missing_gpu()
    if _EMULATOR.fullmatch(name):
        from toolkit.jit.compiler import missing_compiler

        return missing_compiler()
    return None


def _open(name: str) -> Device:
    emulated = _EMULATOR.fullmatch(name) if isinstance(name, str) else None
    if not emulated and name not in NAMES:
        others = "80, 86, 89, 90, 90a, 100, 120"
        raise ValueError(f"device: got {name!r}, wanted one of {NAMES}, or 'emulator:sm_75' (also {others})")
    if problem := device_problem(name):
        raise RuntimeError(f"device {name!r} is not available: {problem}")
    if emulated:
        from toolkit.devices.emulated import EmulatorDevice

        return EmulatorDevice(name, HOPPER if emulated[1] == "90a" else divmod(int(emulated[1] or 80), 10))
    if name == "cuda":
        from toolkit.devices.cuda import CudaDevice

        return CudaDevice()
    if name == "cpu":
        from toolkit.devices.cpu import CpuDevice

        compiling.watch_numba()
        return CpuDevice()
    return MetaDevice()

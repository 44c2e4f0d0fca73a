"""Runs CUDA kernels on the CPU, from their compiled PTX, and checks and counts what they do."""

from toolkit.emulator.launching import launch, run  # noqa: F401
from toolkit.emulator.profiling import Profile, profile
from toolkit.jit.errors import KernelError
from toolkit.jit.tensor_map import TensorMap

__all__ = ["KernelError", "Profile", "TensorMap", "launch", "profile"]


def __dir__() -> list[str]:
    return __all__

"""The SASS of a launch."""

import subprocess
import tempfile
from pathlib import Path

import pytest


def machine_code(launch):
    from cuda.pathfinder import find_nvidia_binary_utility

    if not (disassembler := find_nvidia_binary_utility("nvdisasm")):
        pytest.skip("needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(launch.assembly.cubin)
        return subprocess.run([disassembler, "-c", cubin], check=True, capture_output=True, text=True).stdout

"""Every op test on the emulator runs under the sanitizer, and every kernel that it launches is then assembled."""

import re

import pytest

import toolkit as tk
from toolkit.jit.compiler import assemble, compile_kernel

ARCHITECTURES = [(7, 5), (8, 0), (9, 0)]
FLOAT64_INSTRUCTION = re.compile(r"^\s*[a-z][\w.]*\.f64\b", re.MULTILINE)
HUGE_ANGLES = re.compile("0d3BF921FB54442D19|trig_reduction_slowpathd")  # float32's pi / 2^65; float64's function
checked = set()


def check_kernel(launch, may_spill):
    # sm_75's tensor cores take other dtypes and tiles, so launchers never give it a later card's kernel.
    for architecture in ARCHITECTURES[bool(re.search(r"mma\.sync\S*(k16|tf32)", launch.ptx)) :]:
        ptx = compile_kernel(launch.kernel, launch.argtypes, architecture)
        assembly = assemble(ptx, architecture)
        if HUGE_ANGLES.search(ptx):  # NVIDIA's sine reduces a huge angle in local memory and in float64
            continue
        where = f"{launch.name}{launch.argtypes} on {architecture}"
        assert may_spill or (assembly.spills, assembly.stack) == (0, 0), f"{where} uses local memory"
        has_float64_data = re.search(r"(Array|array)\(float64", repr(launch.argtypes))
        assert has_float64_data or not FLOAT64_INSTRUCTION.search(ptx), f"{where} computes in float64"


@pytest.fixture(autouse=True)
def _sanitize_and_assemble(request):
    if request.node.get_closest_marker("too_large_to_sanitize"):
        yield
        return
    with tk.emulator.profile(sanitize=True) as profile:
        yield
    for launch in profile.launches:
        if launch.kernel is not None and (launch.kernel, launch.argtypes) not in checked:
            checked.add((launch.kernel, launch.argtypes))
            check_kernel(launch, request.node.get_closest_marker("may_spill") is not None)

"""Every test here runs under the sanitizer, and each Hopper kernel that it launches must assemble cleanly."""

import re

import pytest

import toolkit as tk
from tests.ops.machine_code import machine_code
from toolkit.devices import device_problem, get_device

HOPPER = "emulator:sm_90a"
collect_ignore_glob = ["test_*.py"] if device_problem("emulator") else []
checked = set()


def assert_lean(launch):
    assembly = launch.assembly
    assert (assembly.spills, assembly.stack, assembly.remarks) == (0, 0, ())
    assert not re.search(r"\.f64\b|mma\.sync", launch.ptx)
    assert ".extern .shared .align 1024" in launch.ptx
    code = machine_code(launch)
    assert all(name in code for name in ("HGMMA", "UTMALDG", "USETMAXREG"))
    # A product that the assembler had serialised would wait after every instruction.
    assert code.count("HGMMA") >= 2 * code.count("WARPGROUP.DEPBAR")


@pytest.fixture(autouse=True)
def profile():
    with tk.emulator.profile(sanitize=True) as profile:
        yield profile
    for launch in profile.launches:
        if launch.name.endswith("_sm90") and launch.ptx not in checked:
            checked.add(launch.ptx)
            assert_lean(launch)


@pytest.fixture
def hopper(monkeypatch):
    """With 5 multiprocessors, small problems give each block several jobs, and its pipelines wrap between them."""
    device = get_device(HOPPER)
    monkeypatch.setattr(device, "target", device.target._replace(multiprocessors=5))
    return HOPPER

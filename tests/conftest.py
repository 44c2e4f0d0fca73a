"""The `device` fixture: one suite runs on `cpu`, on `emulator`, and on `cuda` where there is a GPU."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from toolkit.comm import section
from toolkit.devices import device_problem

os.environ["TOOLKIT_COMPILE_NOTICE"] = "off"  # what a test finds on stderr must not depend on the cache
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu", "emulator", *([] if device_problem("cuda") else ["cuda"])]


@pytest.fixture(autouse=True)
def _own_section(request):
    """Under MPI, a rank whose test has failed moves on: its next collective must not pair up with one of this test."""
    with section(request.node.nodeid):
        yield


@pytest.fixture(autouse=True)
def _short_collections():
    """Numba keeps millions of objects alive, which every later collection would walk through again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(params=DEVICES)
def device(request):
    if problem := device_problem(request.param):
        pytest.skip(problem)
    return request.param


@pytest.fixture
def agreement_check(monkeypatch):
    """For a test that wants one rank's error on all ranks, which NCCL gives only when asked."""
    monkeypatch.setenv("TOOLKIT_COMM_CHECK", "1")

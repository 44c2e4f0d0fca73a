import importlib
import sys
from unittest import mock

import pytest

import toolkit as tk
from toolkit.core import rankings, registry, variants
from toolkit.devices import device_problem
from toolkit.jit.compiler import missing_compiler

collect_ignore_glob = ["test_*.py"] if missing_compiler() else []


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(rankings.FOLDER_VARIABLE, str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture
def gpu():
    """The stand-in, as the tuner's child processes get it."""
    if not device_problem("cuda"):
        pytest.skip("the stand-in needs a machine with no GPU")
    from tests.devices.fake_gpu import fake_gpu

    with fake_gpu(1) as fake:
        yield fake


@pytest.fixture
def planted(monkeypatch):
    """Its ops and families are declared for one test alone."""
    tk.tuning.variants()
    monkeypatch.setattr(registry, "ops", dict(registry.ops))
    with mock.patch.dict(variants.families):
        sys.modules.pop("tests.tuning.planted", None)
        yield importlib.import_module("tests.tuning.planted")

import pytest

from toolkit.core import rankings
from toolkit.jit.compiler import missing_compiler

collect_ignore_glob = ["test_*.py"] if missing_compiler() else []


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(rankings.FOLDER_VARIABLE, str(tmp_path / "tuning"))
    return tmp_path / "tuning"

"""Live peers: pip install -e ".[peers]", then pytest -m slow tests/peers.

Each test imports its peer inside itself, so that the default run neither needs nor loads them.
"""

import pytest


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")

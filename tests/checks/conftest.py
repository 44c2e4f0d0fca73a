import pytest

from toolkit.core import registry


@pytest.fixture(autouse=True)
def _forget_new_ops():
    before = dict(registry.ops)
    yield
    registry.ops.clear()
    registry.ops.update(before)

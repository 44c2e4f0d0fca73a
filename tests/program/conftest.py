import pytest

from tests.program.models import MODES


@pytest.fixture(params=list(MODES))
def wrap(request):
    """`to_static`, without and with graphs."""
    return MODES[request.param]

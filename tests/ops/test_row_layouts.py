"""Each row width that fills another number of slots compiles another kernel, and any of them might spill.

The fixture in conftest.py assembles what these tests launch.
"""

import pytest

from tests.ops import test_layer_norm, test_residual, test_softmax
from tests.support import FLOATS
from toolkit.kernel import THREADS, WARP_SIZE
from toolkit.kernel.rows import MAX_SLOTS

CHECKS = {
    "layer_norm": test_layer_norm.check,
    "stream": test_residual.check_stream,
    "softmax": test_softmax.check,
    "residual": lambda device, shape, dtype: test_residual.check(device, shape, test_residual.PRE_NORM, None, dtype),
    "norm": lambda device, shape, dtype: test_residual.check(device, shape, test_residual.EVERYTHING, 0.01, dtype),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["emulator"], indirect=True)
@pytest.mark.parametrize("slots", range(1, MAX_SLOTS + 1))
@pytest.mark.parametrize("team", [WARP_SIZE, THREADS])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", CHECKS)
def test_every_count_of_slots(device, op, dtype, team, slots):
    CHECKS[op](device, (3, slots * team * 16 // dtype.itemsize), dtype)

import numpy as np

import toolkit as tk
from tests.ops import moe_reference
from tests.ops.moe_reference import spaced_gates
from tests.ops.row import Row
from tests.support import normal

BIAS = (normal(4) / 9).astype(np.float32)
DTYPES = (tk.float32, tk.bfloat16, tk.float16)  # the gates and their bias are float32


def routed(name, tokens, **options):
    """Dispatch, an expert that squares, and combine."""

    def ours(lib, x, gates):
        y, weights, index, *counts = lib.ops.moe_gate_dispatch(x, gates.astype(lib.float32), BIAS, k=2, **options)
        return lib.ops.moe_combine(y * y, weights, index, options.get("groups", 1)), *counts

    def reference(x, gates):
        y, weights, index, offsets, chosen = moe_reference.dispatch(x, gates, BIAS, k=2, **options)
        return moe_reference.combine(y * y, weights, index), offsets, chosen.astype(np.int32)

    return Row(name, ours, reference, (tokens, 5), spaced_gates(tokens, 4), torch=False, stepwise=True, dtypes=DTYPES)


ROWS = [
    routed("in groups", 12, capacity=1, groups=6),
    routed("packed", 8, capacity=3, use_pad=False),
    Row(
        "auxiliary loss",
        lambda lib, gates, offsets: lib.ops.moe_aux_loss(gates, offsets, k=2),
        lambda gates, offsets: 4 / 2 * (np.diff(offsets, prepend=0) / 12 * gates.mean(0)).sum(),
        *[spaced_gates(12, 4), np.array([3, 10, 15, 24])],
        torch=False,
        casts=True,
    ),
]

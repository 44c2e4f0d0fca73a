"""The ops. Each has a folder: `op.py` (checks, shapes, gradient wiring), `rules.py`, `cuda.py` and `cpu.py`."""

import toolkit.ops.arithmetic.op
import toolkit.ops.memory.op
import toolkit.ops.optimizers.op
import toolkit.ops.reduce.op  # noqa: F401  (these register Tensor's operators and methods)
from toolkit.ops.attention.op import attention
from toolkit.ops.dropout.op import dropout
from toolkit.ops.matmul.op import matmul
from toolkit.ops.views.op import concatenate

__all__ = [
    "attention",
    "concatenate",
    "dropout",
    "matmul",
]

"""Write transformer kernels in Numba-CUDA, shard them over a device mesh, and see both, with or without a GPU."""

from toolkit import emulator, nn, ops, sharding
from toolkit.comm.ledger import ledger
from toolkit.core import apply as _apply  # noqa: F401  (registers itself)
from toolkit.core.creation import from_local, shard, tensor
from toolkit.core.op import Op
from toolkit.core.random import seed
from toolkit.core.rules import rule
from toolkit.core.tape import no_grad
from toolkit.core.tensor import Tensor
from toolkit.devices.dtypes import bfloat16, float16, float32, float64, int32, int64
from toolkit.plans.strategy import parallelize
from toolkit.sharding import Mesh, Partial, Replicate, Shard

__all__ = [
    "Mesh",
    "Op",
    "Partial",
    "Replicate",
    "Shard",
    "Tensor",
    "bfloat16",
    "emulator",
    "float16",
    "float32",
    "float64",
    "from_local",
    "int32",
    "int64",
    "ledger",
    "nn",
    "no_grad",
    "ops",
    "parallelize",
    "rule",
    "seed",
    "shard",
    "sharding",
    "tensor",
]

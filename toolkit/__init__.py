"""Write transformer kernels in Numba-CUDA, shard them over a device mesh, and see both, with or without a GPU."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from toolkit import interrupts as _interrupts

# NumPy, for one, cannot be imported again once its import has been interrupted.
with _interrupts.deferred():
    from toolkit import comm, emulator, models, nn, ops, parallel, program, sharding
    from toolkit import display as _display
    from toolkit.checks.gradients import check_grad
    from toolkit.checks.rules import check_rule
    from toolkit.comm.ledger import ledger
    from toolkit.core.creation import from_local, shard, tensor
    from toolkit.core.op import Op
    from toolkit.core.precision import get_float32_matmul_precision, set_float32_matmul_precision
    from toolkit.core.random import get_rng_state, random_key, seed, set_rng_state
    from toolkit.core.rules import rule
    from toolkit.core.selected_rows import SelectedRows
    from toolkit.core.tape import no_grad
    from toolkit.core.tensor import Tensor
    from toolkit.devices.errors import error_code
    from toolkit.dtypes import bfloat16, float16, float32, float64, int32, int64
    from toolkit.models.gpt2_transformer import load_gpt2 as _load_gpt2
    from toolkit.nn.checkpoints import load_checkpoint, save_checkpoint
    from toolkit.nn.tensor_files import load, save
    from toolkit.ops.builders.op import elementwise, rowwise
    from toolkit.ops.builders.reduction import reduction
    from toolkit.ops.elementwise.arithmetic import absolute as abs  # noqa: F401
    from toolkit.ops.elementwise.arithmetic import clamp, maximum, minimum
    from toolkit.ops.elementwise.functions import cos, exp, log, relu, rsqrt, sigmoid, silu, sin, softplus, sqrt, tanh
    from toolkit.ops.elementwise.logic import (
        logical_and,
        logical_not,
        logical_or,
        logical_xor,
        masked_fill,
        tril,
        triu,
        where,
    )
    from toolkit.ops.indexing.op import gather, index_select, one_hot, scatter, scatter_add
    from toolkit.ops.matmul.einsum import einsum
    from toolkit.ops.memory.constants import arange, full, full_like, ones, ones_like, zeros, zeros_like
    from toolkit.ops.random.op import rand, rand_like, randint, randn, randn_like
    from toolkit.ops.reduce.functions import all, any, logsumexp, max, mean, min, std, sum, var  # noqa: F401
    from toolkit.ops.softmax import log_softmax, softmax
    from toolkit.ops.sorting.cumsum.op import cumsum
    from toolkit.ops.sorting.order.op import argmax, argmin, argsort, sort, topk
    from toolkit.ops.views.shapes import flatten, pad, roll, split, squeeze, stack, unsqueeze
    from toolkit.parallel import collectives
    from toolkit.parallel.per_shard import shard_map
    from toolkit.parallel.strategy import parallelize
    from toolkit.planner.compare import compare_plans
    from toolkit.planner.hardware import Hardware
    from toolkit.planner.pricing import price
    from toolkit.planner.training import price_training
    from toolkit.program.recompute import recompute
    from toolkit.program.static import to_static
    from toolkit.pytorch import to_torch
    from toolkit.sharding import Mesh, Partial, Replicate, Shard
_interrupts.adopt_submodules(__name__)
nn.load_gpt2 = _load_gpt2

if _TYPE_CHECKING:
    from toolkit import kernel, tuning, viz

# Without abs, all, any, max, min and sum, so that `from toolkit import *` leaves Python's own.
__all__ = [
    "Hardware",
    "Mesh",
    "Op",
    "Partial",
    "Replicate",
    "SelectedRows",
    "Shard",
    "Tensor",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "bfloat16",
    "check_grad",
    "check_rule",
    "clamp",
    "collectives",
    "comm",
    "compare_plans",
    "cos",
    "cumsum",
    "einsum",
    "elementwise",
    "emulator",
    "error_code",
    "exp",
    "flatten",
    "float16",
    "float32",
    "float64",
    "from_local",
    "full",
    "full_like",
    "gather",
    "get_float32_matmul_precision",
    "get_rng_state",
    "index_select",
    "int32",
    "int64",
    "kernel",
    "ledger",
    "load",
    "load_checkpoint",
    "log",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "masked_fill",
    "maximum",
    "mean",
    "minimum",
    "models",
    "nn",
    "no_grad",
    "one_hot",
    "ones",
    "ones_like",
    "ops",
    "pad",
    "parallel",
    "parallelize",
    "price",
    "price_training",
    "program",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "random_key",
    "recompute",
    "reduction",
    "relu",
    "roll",
    "rowwise",
    "rsqrt",
    "rule",
    "save",
    "save_checkpoint",
    "scatter",
    "scatter_add",
    "seed",
    "set_float32_matmul_precision",
    "set_rng_state",
    "shard",
    "shard_map",
    "sharding",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "tanh",
    "tensor",
    "to_static",
    "to_torch",
    "topk",
    "tril",
    "triu",
    "tuning",
    "unsqueeze",
    "var",
    "viz",
    "where",
    "zeros",
    "zeros_like",
]


def __getattr__(name: str) -> object:
    """These load on first use, because numba-cuda and matplotlib are slow to import."""
    if name in ("kernel", "tuning", "viz"):
        return _interrupts.import_module(f"toolkit.{name}")
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    """What Tab offers. Each public package does the same, which keeps its inner modules out."""
    return [*__all__, "abs", "all", "any", "max", "min", "sum"]


_display.renderers.append(lambda value: _interrupts.import_module("toolkit.viz.displays").bundle(value))

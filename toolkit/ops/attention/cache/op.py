from __future__ import annotations

from toolkit.core.arguments import check_dtype, check_given, check_shape
from toolkit.core.op import Op, TensorType, launchers
from toolkit.devices.errors import error_code
from toolkit.dtypes import int64
from toolkit.sharding import Replicate, Shard, Spec
from toolkit.sharding.spec import replicated

CACHE_IS_FULL = error_code("KVCache: got {} new tokens at position {}, but it has room for {} in all", IndexError)


def _infer(cache: TensorType, new: TensorType, start: TensorType) -> tuple[()]:
    check_given(cache=cache, new=new, start=start)
    check_dtype("cache", cache)
    check_shape("cache", cache, "batch", "capacity", "heads", "size")
    check_dtype("new", new, cache.dtype)
    check_shape("new", new, cache.shape[0], "length", *cache.shape[2:])
    check_dtype("start", start, int64)
    check_shape("start", start)
    return ()


def _rule(cache: Spec, new: Spec, start: Spec) -> tuple[list[Spec], list[Spec]]:
    """The new tokens are placed like the cache. Where its tokens are split, each device keeps those that fall to it."""
    placements = [Replicate() if each == Shard(1) else each for each in cache.placements]
    return [cache, Spec.from_placements(new.shape, cache.mesh, placements), replicated((), cache.mesh)], []


cache_write_op = Op(
    "cache_write",
    inputs=("cache", "new", "start"),
    outputs=(),
    infer=_infer,
    rule=_rule,
    mutates=("cache",),
    flops=lambda *inputs: 0,
    integer_inputs=("start",),
    **launchers(__name__, "write"),
)
"""cache[:, start : start + length] = new, where `start` is on the device."""

"""Between a global tensor and each device's own piece of it. No data moves, in either pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from toolkit.core.reshard import move, move_gradient, onto, relabelled, with_partial_sums
from toolkit.core.tape import record
from toolkit.core.tensor import Tensor
from toolkit.sharding import Partial, Replicate, Shard, Spec
from toolkit.sharding.placements import Placement

Choice = Mapping[int, Placement]
"""For some mesh axes, by position."""


class UnevenShardsError(ValueError):
    """Per-shard code has one shape for all devices."""


def to_local(x: Tensor, wanted: Choice, op: str) -> Tensor:
    """The pieces that `x` has when it is placed so, as a tensor that varies along the mesh axes that split it."""
    x = move(x, _with(_clear_of(x.spec.reduced() if wanted else x.spec, wanted), wanted), op, "asked for")
    ways = _ways(x.spec, wanted)
    if any(length % count for length, count in zip(x.shape, ways, strict=True)):
        raise UnevenShardsError(f"{op}: got {x.spec} on {x.spec.mesh}, wanted shards of one size; pad it")
    shape = [length // count for length, count in zip(x.shape, ways, strict=True)]
    split = [dim for dim, each in wanted.items() if isinstance(each, Shard)]
    return _relabel(x, Spec.from_placements(shape, x.spec.mesh, x.spec.varied(split).placements), op)


def to_global(x: Tensor, given: Choice, op: str) -> Tensor:
    """The tensor of which each device's `x` is the piece, or the term, that `given` says."""
    spread = {dim: each for dim, each in given.items() if each != Replicate()}
    if not spread:
        return x
    x = move(x, _clear_of(x.spec.reduced(), spread).varied(spread), op, "asked for")
    spec = _with(x.spec, spread)
    shape = [length * count for length, count in zip(x.shape, _ways(spec, spread), strict=True)]
    return _relabel(x, Spec.from_placements(shape, spec.mesh, spec.placements), op)


def _with(spec: Spec, choice: Choice) -> Spec:
    return functools.reduce(lambda each, dim: each.placed(dim, choice[dim]), choice, spec)


def _clear_of(spec: Spec, choice: Choice) -> Spec:
    """Without other mesh axes' splits of the tensor axes that `choice` splits: they would nest."""
    axes = {each.axis for each in _with(spec, choice).placements if isinstance(each, Shard)}
    chosen = {_with(spec, choice).placements[dim] for dim in choice}
    return spec.replicated_along(
        dim for axis in axes if Shard(axis) in chosen for dim in spec.splits[axis] if dim not in choice
    )


def _ways(spec: Spec, choice: Choice) -> list[int]:
    return [math.prod(spec.mesh.shape[dim] for dim in dims if dim in choice) for dims in spec.splits]


def _relabel(x: Tensor, spec: Spec, op: str) -> Tensor:
    if spec == x.spec:
        return x
    origin, dtype, same = x.spec, x.dtype, relabelled(x, spec)
    # Each term of a sum has the whole of its gradient.
    back = origin.replicated_along(dim for dim, each in enumerate(spec.placements) if isinstance(each, Partial))

    def backward(grad: Tensor) -> list[Tensor]:
        grad = onto(grad, spec.mesh, op, "undoes the forward")
        sums = [dim for dim in grad.spec.partial if spec.placements[dim] == Replicate()]
        grad = move_gradient(grad, with_partial_sums(spec.reduced(), sums), dtype, op, "undoes the forward")
        return [relabelled(grad, with_partial_sums(back, sums))]

    record(op, [x], [same], backward)
    return same

"""Differentiable collectives, for code inside `tk.shard_map`. Each names a mesh axis, and enters the ledger."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from toolkit.core.arguments import check_integer
from toolkit.core.creation import as_tensors
from toolkit.core.reshard import follow, move, onto
from toolkit.core.tape import no_grad, record
from toolkit.core.tensor import Tensor
from toolkit.parallel.per_shard import Scope, scope
from toolkit.parallel.shards import UnevenShardsError, to_global, to_local
from toolkit.sharding import Partial, Shard
from toolkit.sharding.mesh import common_mesh
from toolkit.sharding.routes import permutation

__all__ = ["all_gather", "all_to_all", "axis_index", "axis_size", "pmax", "pmean", "ppermute", "psum", "reduce_scatter"]

Axes = str | Sequence[str]


def _scope(op: str, names: Iterable[str]) -> Scope:
    if (found := scope.get()) is None:
        raise RuntimeError(f"{op}: it is for code inside tk.shard_map; to move a global tensor, use its reshard()")
    for name in names:
        if name not in found.axes:
            raise ValueError(f"{op}: got the mesh axis {name!r}, wanted one of shard_map's: {found.axes}")
    return found


def _along(op: str, x: Any, axes: Axes) -> tuple[Tensor, list[int]]:
    """`x` on the mesh, and those axes by position."""
    names = list(dict.fromkeys(axes)) if isinstance(axes, list | tuple) else [axes]
    # An op's backward runs after `shard_map` has returned, but its tensors still know their axes.
    if not (isinstance(x, Tensor) and set(names) <= {x.spec.mesh.axis_names[dim] for dim in x.spec.varying}):
        found = _scope(op, names)  # type: ignore[arg-type]
        x = x if isinstance(x, Tensor) else as_tensors(x)[0].to(found.device)
        x = onto(x, common_mesh([found.mesh, x.mesh or found.mesh]) or found.mesh, op, "the function runs there")
    return x, [x.spec.mesh.dim(name) for name in names]  # type: ignore[arg-type]


def _one(op: str, x: Any, axis: str) -> tuple[Tensor, int]:
    if not isinstance(axis, str):
        raise TypeError(f"{op}: got {axis!r}, wanted the name of one mesh axis")
    x, (dim,) = _along(op, x, axis)
    return x, dim


def _tensor_axis(name: str, axis: int, x: Tensor) -> int:
    return check_integer(name, axis, -x.ndim, x.ndim - 1) % x.ndim


def _reduced(op: str, x: Any, axis: Axes, reduce: str) -> Tensor:
    x, dims = _along(op, x, axis)
    terms = to_global(x, dict.fromkeys(dims, Partial(reduce)), op)
    return move(terms, terms.spec.reduced(), op, "asked for")


def psum(x: Any, axis: Axes) -> Tensor:
    """The sum of the devices' `x` along one or several mesh axes, on each of them: an all-reduce."""
    return _reduced("psum", x, axis, "sum")


def pmean(x: Any, axis: Axes) -> Tensor:
    """`psum`, divided by the number of devices."""
    x, dims = _along("pmean", x, axis)
    return _reduced("pmean", x, axis, "sum") / math.prod(x.spec.mesh.shape[dim] for dim in dims)


def pmax(x: Any, axis: Axes) -> Tensor:
    """The largest of the devices' `x`, element by element. Those that tie share the gradient."""
    x, dims = _along("pmax", x, axis)
    x = move(x, x.spec.reduced().varied(dims), "pmax", "asked for")
    with no_grad():
        largest = _reduced("pmax", own := x.detach(), axis, "max")

    def backward(grad: Tensor) -> list[Tensor]:
        wins = own.eq(value).astype(own.dtype)
        return [grad.astype(own.dtype) * wins / _reduced("pmax", wins, axis, "sum")]

    value, result = largest.detach(), largest.detach()
    record("pmax", [x], [result], backward)
    return result


def all_gather(x: Any, axis: str, dim: int = 0) -> Tensor:
    """The devices' `x` joined along its axis `dim`, on each of them."""
    x, own = _one("all_gather", x, axis)
    joined = to_global(x, {own: Shard(_tensor_axis("dim", dim, x))}, "all_gather")
    return move(joined, joined.spec.replicated_along([own]), "all_gather", "asked for")


def reduce_scatter(x: Any, axis: str, dim: int = 0) -> Tensor:
    """`psum`, of which device i keeps the i-th of equal parts along `dim`."""
    x, own = _one("reduce_scatter", x, axis)
    terms, wanted = to_global(x, {own: Partial()}, "reduce_scatter"), Shard(_tensor_axis("dim", dim, x))
    parts = move(
        terms,
        terms.spec.replicated_along(terms.spec.splits[wanted.axis]).placed(own, wanted),
        "reduce_scatter",
        "asked for",
    )
    return to_local(parts, {own: wanted}, "reduce_scatter")


def all_to_all(x: Any, axis: str, split_dim: int = 0, concat_dim: int = 0) -> Tensor:
    """Device i gets the i-th of equal parts along `split_dim` from every device, and joins them along `concat_dim`."""
    x, own = _one("all_to_all", x, axis)
    split, concat = _tensor_axis("split_dim", split_dim, x), _tensor_axis("concat_dim", concat_dim, x)
    if x.shape[split] % (devices := x.spec.mesh.shape[own]):
        raise UnevenShardsError(f"all_to_all: got shape {x.shape}, wanted {devices} equal parts along axis {split}")
    if split == concat:
        return all_to_all(x.unsqueeze(split), axis, split + 1, split).reshape(x.shape)
    return to_local(to_global(x, {own: Shard(concat)}, "all_to_all"), {own: Shard(split)}, "all_to_all")


def ppermute(x: Any, axis: str, pairs: Iterable[tuple[int, int]]) -> Tensor:
    """For each pair of positions (source, target), the target gets the source's `x`. Any other device gets zeros."""
    x, own = _one("ppermute", x, axis)
    last = x.spec.mesh.shape[own] - 1
    try:
        checked = [(check_integer("source", a, 0, last), check_integer("target", b, 0, last)) for a, b in pairs]
    except (TypeError, ValueError) as error:
        raise ValueError(f"pairs: wanted pairs of positions on {axis!r}, such as [(0, 1), (1, 0)]; {error}") from None
    if any(len(set(side)) < len(checked) for side in zip(*checked, strict=True)):
        raise ValueError(f"pairs: got {checked}, wanted each device at most once as a source, and once as a target")
    x = move(x, x.spec.reduced().varied([own]), "ppermute", "asked for")
    return follow(x, permutation(x.spec, own, checked), "ppermute", "asked for")


def axis_size(axis: str) -> int:
    """The number of devices along that mesh axis."""
    mesh = _scope("axis_size", [axis]).mesh
    return mesh.shape[mesh.dim(axis)]


def axis_index(axis: str) -> Tensor:
    """Each device's position along the axis: an int32 scalar. It is a tensor, since the Python runs only once."""
    return _scope("axis_index", [axis]).counting(axis, np.arange(axis_size(axis), dtype=np.int32))

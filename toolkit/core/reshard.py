"""Moves tensors between placements. The gradient of a reshard is the reshard back."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.comm import buckets, communicator, ledger
from toolkit.comm.base import Transfer
from toolkit.core.recording import note_step, recorder
from toolkit.core.tape import is_recorded, no_grad, phase, record, setting
from toolkit.core.tensor import Tensor
from toolkit.dtypes import HALVES, compute_dtype, float32
from toolkit.sharding import Mesh, Partial, Replicate, Spec
from toolkit.sharding.mesh import ONE_DEVICE, common_mesh
from toolkit.sharding.placements import Placement
from toolkit.sharding.reshard import Step, plan_reshard
from toolkit.sharding.routes import Route, from_stage
from toolkit.sharding.spec import replicated

PLACED_LIKE_ITS_TENSOR = "a gradient ends up placed like its tensor"


def move(source: Tensor, target: Spec, op: str, reason: str) -> Tensor:
    """`source` placed as `target`, with `op` and `reason` in the ledger."""
    if source.spec.mesh is not target.mesh:
        source = onto(source, target.mesh, op, reason)
    if source.spec == target:
        return source
    return _link(source, transfer(source, target, ledger.Cause(op, phase.get(), reason)), op, reason)


@functools.lru_cache(maxsize=4096)
def typed_steps(source: Spec, target: Spec, given: np.dtype, wanted: np.dtype) -> tuple[tuple[Step, np.dtype], ...]:
    """The steps of a reshard, each with the dtype of its result. The last one that adds gives `wanted`.

    Sums of 16-bit terms stay in float32 until then, so that they are rounded once however many mesh axes they cross.
    """
    steps = plan_reshard(source, target)
    sums_left, dtype, typed = sum(step.adds for step in steps), given, []
    for step in steps:
        if step.adds:
            sums_left -= 1
            dtype = compute_dtype(given) if sums_left else wanted
        typed.append((step, dtype))
    return tuple(typed)


def transfer(source: Tensor, target: Spec, cause: ledger.Cause, summed_to: np.dtype | None = None) -> Tensor:
    """Run the steps of a reshard, off the tape. If any of them adds, the result has the dtype `summed_to`."""
    for step, dtype in typed_steps(source.spec, target, source.dtype, source.dtype if summed_to is None else summed_to):
        source = take_step(step, cause, source, dtype)
    return source


def take_step(step: Step | Route, cause: ledger.Cause, source: Tensor, dtype: np.dtype) -> Tensor:
    moved, device, cause = Tensor(step.target, dtype, source._device, []), source._device, cause.here()
    if tracing := recorder.get():
        tracing.reshard(step, cause, source, moved)
    else:
        if device.family != "meta" and (source._pieces or step.target.mesh.local_ranks):
            link, group = communicator(step.mesh), buckets.current.get()
            if group and step.communicates and step.mesh.comm != "local":
                moved._pieces = group.add(link, device, Transfer(step, source._pieces, dtype), source.dtype)
            else:
                moved._pieces = link.run(step, device, source._pieces, dtype)
        ledger.record(step, step.bytes_sent(source.dtype.itemsize, dtype.itemsize), cause)
    if step.source.mesh != step.target.mesh:  # a recomputed block keeps what another stage sent it
        return moved
    return note_step(
        functools.partial(_take_again, step, cause, dtype, buckets.current.get() is not None), source, moved
    )


def _take_again(step: Step | Route, cause: ledger.Cause, dtype: np.dtype, overlaps: bool, source: Tensor) -> Tensor:
    with buckets.together() if overlaps else contextlib.nullcontext():
        return take_step(step, cause._replace(phase=phase.get()), source, dtype)


def follow(source: Tensor, route: Route, op: str, reason: str) -> Tensor:
    """`source`, which is placed as `route.source`, at the end of that route. The gradient takes it the other way."""
    moved = take_step(route, ledger.Cause(op, phase.get(), reason), source, source.dtype)

    def move_back(grad: Tensor) -> list[Tensor]:
        grad = onto(grad, route.target.mesh, op, reason)
        sums = [dim for dim in grad.spec.partial if dim != route.dim and route.target.placements[dim] == Replicate()]
        ends = (route.target.reduced(), route.source.reduced())
        start, end = (with_partial_sums(each, sums) for each in ends)
        return [follow(move_gradient(grad, start, moved_dtype, op, reason), route.backwards(start, end), op, reason)]

    moved_dtype = source.dtype
    record(route.kind, [source], [moved], move_back)
    return moved


def move_gradient(grad: Tensor, target: Spec, dtype: np.dtype, op: str, reason: str) -> Tensor:
    """`move` for the gradient of a value of that dtype: see `is_unrounded`."""
    if dtype not in HALVES or grad.spec.mesh is ONE_DEVICE:
        return move(grad, target, op, reason)
    if grad.spec.mesh != target.mesh:
        grad = onto(move_gradient(grad, _portable(grad.spec, target.mesh), dtype, op, reason), target.mesh, op, reason)
    moved = transfer(grad, target, ledger.Cause(op, phase.get(), reason), float32 if target.partial else dtype)
    return moved if target.partial else moved.astype(dtype)


def is_unrounded(grad: Tensor, dtype: np.dtype) -> bool:
    """Whether the gradient of a 16-bit value is a partial sum in float32.

    It stays so through reshards and ops that only copy, and is rounded by the reduction that completes it.
    """
    return grad.dtype == float32 and dtype in HALVES and bool(grad.spec.partial)


def rounded_gradient(grad: Tensor, dtype: np.dtype, op: str) -> Tensor:
    return move_gradient(grad, grad.spec.reduced(), dtype, op, "partial sums are reduced before they are rounded")


def _link(source: Tensor, moved: Tensor, op: str, reason: str) -> Tensor:
    origin, target, dtype = source.spec, moved.spec, source.dtype
    varied = [dim for dim in target.varying if dim not in origin.varying]

    def move_back(grad: Tensor) -> list[Tensor]:
        if grad.spec.mesh is not origin.mesh:
            grad = onto(grad, common_mesh([origin.mesh, grad.mesh or origin.mesh]) or origin.mesh, op, reason)
        before, after = origin.on(grad.spec.mesh), target.replicated_along(varied).on(grad.spec.mesh)
        if varied:  # each device used the value in its own way, so their gradients add up
            dims = [grad.spec.mesh.dim(origin.mesh.axis_names[dim]) for dim in varied]
            grad = move_gradient(grad, grad.spec.varied(dims), dtype, op, reason)
            grad = relabelled(grad, with_partial_sums(grad.spec, dims))
        undone = _undone(grad.spec, before, after)
        return [move_gradient(grad, undone, dtype, op, f"undoes the forward reshard ({reason})")]

    return _record_placement("reshard", source, moved, move_back)


def _record_placement(name: str, source: Tensor, placed: Tensor, backward: Callable[..., list[Tensor]]) -> Tensor:
    record(name, [source], [placed], backward)
    if placed._node is not None:
        placed._node.only_places = True
    return placed


def _undone(grad: Spec, origin: Spec, target: Spec) -> Spec:
    """Only the mesh axes that the reshard changed go back; on the others a partial gradient may still meet more."""
    placements = [
        now if old == new else Replicate() if isinstance(old, Partial) else old
        for now, old, new in zip(grad.placements, origin.placements, target.placements, strict=True)
    ]
    return Spec.from_placements(origin.shape, origin.mesh, placements)


def _copies_of(source: Tensor) -> dict[Any, Any]:
    if tracing := recorder.get():
        return tracing.reshards_of(source)
    source._reshards = source._reshards or {}
    return source._reshards


def _once(source: Tensor, target: Spec, make: Callable[[], Tensor], link: Callable[[Tensor], Tensor]) -> Tensor:
    """Later calls share the copy and its tape node, for as long as `source` is unchanged."""
    copies = {} if source._sliced and target.mesh == source.spec.mesh else _copies_of(source)
    writes, copy, find_node = copies.get(target, (None, None, None))
    if writes != source._version.writes:
        copy, find_node = make(), None
    moved = copy.detach()
    if is_recorded([source]):
        # Held weakly: the node of a leaf points back at it, and a cycle would delay freeing both.
        node = (find_node and find_node()) or link(moved)._node
        node.reusable, moved._node, moved._requires_grad = True, node, True
        find_node = weakref.ref(node)
    copies[target] = (source._version.writes, copy, find_node)
    return moved


def move_once(source: Tensor, target: Spec, op: str, reason: str) -> Tensor:
    """Like `move` on one mesh, but an unchanged `source` moves only once."""
    cause = ledger.Cause(op, phase.get(), reason)
    return _once(source, target, lambda: transfer(source, target, cause), lambda new: _link(source, new, op, reason))


def onto(source: Tensor, mesh: Mesh, op: str, reason: str) -> Tensor:
    """`source` on another mesh of the same root, placed as before where that is possible."""
    old = source.spec.mesh
    if old == mesh:
        return source
    if old is ONE_DEVICE:
        return spread(source, mesh)
    if common_mesh([old, mesh]) is None:
        raise ValueError(f"{op}: got a tensor on {old}, wanted one on {mesh}")
    source = move(source, _portable(source.spec, mesh), op, reason)
    if old.stage_axis is not None and old.chunk != mesh.chunk:
        source = _sent(source, old.whole if mesh.stage_axis is None else old.stage(old.stage_axis, mesh.chunk), op)
    if source.spec.mesh == mesh:
        return source
    # Where `mesh` has fewer devices, or more, the gradient stays there until it meets others or is placed.
    is_reordered = sorted(mesh.axis_names) == sorted(old.axis_names) and mesh.axis_names != old.axis_names
    return _record_placement(
        "onto",
        source,
        relabelled(source, source.spec.on(mesh)),
        lambda grad: [onto(grad, mesh[old.axis_names], op, reason) if is_reordered else grad],
    )


def _portable(spec: Spec, mesh: Mesh) -> Spec:
    """Replicated along the axes that `mesh` lacks, and along those whose splits it would nest in another order."""
    names = spec.mesh.axis_names
    lost = [dim for dim, name in enumerate(names) if name not in mesh.axis_names or name == mesh.stage_axis]
    for dims in spec.splits:
        order = [mesh.dim(names[dim]) for dim in dims if dim not in lost]
        lost += dims[1:] if order != sorted(order) else ()
    return spec.replicated_along(lost)


def _sent(source: Tensor, mesh: Mesh, op: str) -> Tensor:
    route, home = from_stage(source.spec, mesh), source.spec.mesh
    is_weight = source._is_parameter or source._version.origin is not None
    reason = "a parameter is used by another stage" if is_weight else "it lies on another stage"
    reason = reason if mesh.stage_axis else "every stage needs it"

    def send() -> Tensor:
        with buckets.together():
            return take_step(route, ledger.Cause(op, phase.get(), reason), source, source.dtype)

    def send_back(grad: Tensor) -> list[Tensor]:
        return [grad if is_weight else onto(grad, home, op, reason)]  # a weight's waits for the last microbatch

    return _once(source, route.target, send, lambda new: _record_placement(route.kind, source, new, send_back))


def spread(source: Tensor, mesh: Mesh) -> Tensor:
    """A one-device tensor as a replicated one that shares its memory."""
    # The gradient stays on the mesh, where it can be added to others before anything is reduced.
    return _record_placement("spread", source, relabelled(source, replicated(source.shape, mesh)), lambda grad: [grad])


def relabelled(source: Tensor, spec: Spec) -> Tensor:
    """The same pieces under another Spec, off the tape. On another mesh, a rank has those of the nearest one."""
    old, mesh = source.spec.mesh, spec.mesh
    same = Tensor(spec, source.dtype, source._device, [], source._version)
    again = functools.partial(relabelled, spec=spec)
    if tracing := recorder.get():
        name = "off_mesh" if mesh is ONE_DEVICE else "relabel" if mesh == old else "onto_mesh"
        tracing.call(name, again, [source], same)
    elif mesh == old:
        same._pieces = source._pieces
    elif len(source._pieces) == 1:
        same._pieces = [source._pieces[0]] * len(mesh.local_ranks)
    elif source._pieces:
        same._pieces = [source._pieces[old.nearest(mesh, rank)] for rank in mesh.local_ranks]
    return note_step(again, source, same)


def with_partial_sums(spec: Spec, dims: Sequence[int]) -> Spec:
    return functools.reduce(lambda each, dim: each.placed(dim, Partial()), dims, spec)


def reshard(source: Tensor, placements: Sequence[Placement]) -> Tensor:
    if source.mesh is None and len(placements):
        raise ValueError(f"placements: got {placements} for a tensor on no mesh; put it on one with tk.shard")
    return move(source, Spec.from_placements(source.shape, source.spec.mesh, placements), "reshard", "asked for")


def gather(source: Tensor, op: str = "numpy", reason: str = "the host reads the global value") -> Tensor:
    """The global value on one device, cut from the tape."""
    if source.spec.mesh is ONE_DEVICE:
        return source.detach()
    with no_grad():
        whole = move(source, replicated(source.shape, source.spec.mesh), op, reason)
        whole = onto(whole.detach(), source.spec.mesh.whole, op, reason)
    return relabelled(whole, replicated(source.shape))


def place_gradient(grad: Tensor, leaf: Tensor) -> Tensor:
    if not leaf._layer:
        return _placed_like(grad, leaf)
    with setting(ledger.running_layer, leaf._layer):
        return _placed_like(grad, leaf)


def _placed_like(grad: Tensor, leaf: Tensor) -> Tensor:
    reason = PLACED_LIKE_ITS_TENSOR
    if leaf.mesh is not None:
        placed = move_gradient(grad, leaf.spec, leaf.dtype, "grad", reason)
        if placed.dtype == leaf.dtype:
            return placed
        return move(rounded_gradient(placed, leaf.dtype, "grad"), leaf.spec, "grad", reason)  # the leaf is partial
    if grad.dtype != leaf.dtype:
        grad = move_gradient(grad, replicated(grad.shape, grad.spec.mesh), leaf.dtype, "grad", reason)
    return gather(grad, "grad", reason)

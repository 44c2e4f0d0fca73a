"""Moves tensors between placements. The gradient of a reshard is the reshard back."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from toolkit.comm import communicator, ledger
from toolkit.core.recording import note_step, recorder
from toolkit.core.tape import is_recorded, no_grad, phase, record
from toolkit.core.tensor import Tensor
from toolkit.dtypes import HALVES, compute_dtype, float32
from toolkit.sharding import Mesh, Partial, Replicate, Spec
from toolkit.sharding.mesh import ONE_DEVICE
from toolkit.sharding.placements import Placement
from toolkit.sharding.reshard import Step, plan_reshard
from toolkit.sharding.spec import replicated


def move(source: Tensor, target: Spec, op: str, reason: str) -> Tensor:
    """`source` placed as `target`, with `op` and `reason` in the ledger."""
    if source.spec.mesh is ONE_DEVICE and target.mesh is not ONE_DEVICE:
        source = spread(source, target.mesh)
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


def take_step(step: Step, cause: ledger.Cause, source: Tensor, dtype: np.dtype) -> Tensor:
    moved = Tensor(step.target, dtype, source._device, [])
    if tracing := recorder.get():
        tracing.reshard(step, cause, source, moved)
    else:
        if source._pieces:
            moved._pieces = communicator(step.target.mesh).run(step, source._device, source._pieces, dtype)
        ledger.record(step, step.bytes_sent(source.dtype.itemsize, dtype.itemsize), cause)
    return note_step(lambda again: take_step(step, cause._replace(phase=phase.get()), again, dtype), source, moved)


def _move_gradient(grad: Tensor, target: Spec, dtype: np.dtype, op: str, reason: str) -> Tensor:
    """`move` for the gradient of a value of that dtype: see `is_unrounded`."""
    if dtype not in HALVES or grad.spec.mesh is ONE_DEVICE:
        return move(grad, target, op, reason)
    moved = transfer(grad, target, ledger.Cause(op, phase.get(), reason), float32 if target.partial else dtype)
    return moved if target.partial else moved.astype(dtype)


def is_unrounded(grad: Tensor, dtype: np.dtype) -> bool:
    """Whether the gradient of a 16-bit value is a partial sum in float32.

    It stays so through reshards and ops that only copy, and is rounded by the reduction that completes it.
    """
    return grad.dtype == float32 and dtype in HALVES and bool(grad.spec.partial)


def rounded_gradient(grad: Tensor, dtype: np.dtype, op: str) -> Tensor:
    return _move_gradient(grad, grad.spec.reduced(), dtype, op, "partial sums are reduced before they are rounded")


def _link(source: Tensor, moved: Tensor, op: str, reason: str) -> Tensor:
    origin, target, dtype = source.spec, moved.spec, source.dtype

    def move_back(grad: Tensor) -> list[Tensor]:
        undone = _undone(grad.spec, origin, target)
        return [_move_gradient(grad, undone, dtype, op, f"undoes the forward reshard ({reason})")]

    return _record_placement("reshard", source, moved, move_back)


def _record_placement(name: str, source: Tensor, placed: Tensor, backward: Callable[..., list[Tensor]]) -> Tensor:
    record(name, [source], [placed], backward)
    if placed._node is not None:
        placed._node.only_places = True
    return placed


def _undone(grad: Spec, origin: Spec, target: Spec) -> Spec:
    """Only the mesh axes that the reshard changed go back; on the others a partial gradient may still meet more."""
    if grad.mesh is ONE_DEVICE:
        grad = replicated(grad.shape, origin.mesh)
    placements = [
        now if old == new else Replicate() if isinstance(old, Partial) else old
        for now, old, new in zip(grad.placements, origin.placements, target.placements, strict=True)
    ]
    return Spec.from_placements(origin.shape, origin.mesh, placements)


def move_once(source: Tensor, target: Spec, op: str, reason: str) -> Tensor:
    """Like `move`, but later calls share the copy and its tape node for as long as `source` is unchanged."""
    if tracing := recorder.get():
        copies = tracing.reshards_of(source)
    else:
        copies = source._reshards = source._reshards or {}
    writes, copy, find_node = copies.get(target, (None, None, None))
    if writes != source._version.writes:
        copy, find_node = transfer(source, target, ledger.Cause(op, phase.get(), reason)), None
    moved = copy.detach()
    if is_recorded([source]):
        # Held weakly: the node of a leaf points back at it, and a cycle would delay freeing both.
        node = (find_node and find_node()) or _link(source, moved, op, reason)._node
        node.reusable, moved._node, moved._requires_grad = True, node, True
        find_node = weakref.ref(node)
    copies[target] = (source._version.writes, copy, find_node)
    return moved


def spread(source: Tensor, mesh: Mesh) -> Tensor:
    """A one-device tensor as a replicated one that shares its memory."""
    # The gradient stays on the mesh, where it can be added to others before anything is reduced.
    return _record_placement("spread", source, _replicas_on(mesh, source), lambda grad: [grad])


def _replicas_on(mesh: Mesh, source: Tensor) -> Tensor:
    """The memory of a tensor that is whole on each of its devices, as a replicated tensor on `mesh`."""
    copies = Tensor(replicated(source.shape, mesh), source.dtype, source._device, [], source._version)
    again = functools.partial(_replicas_on, mesh)
    if tracing := recorder.get():
        tracing.call("off_mesh" if mesh is ONE_DEVICE else "onto_mesh", again, [source], copies)
    elif source._pieces:
        copies._pieces = [source._pieces[0]] * len(communicator(mesh).ranks)
    return note_step(again, source, copies)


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
    return _replicas_on(ONE_DEVICE, whole)


def place_gradient(grad: Tensor, leaf: Tensor) -> Tensor:
    reason = "a gradient ends up placed like its tensor"
    if leaf.mesh is not None:
        placed = _move_gradient(grad, leaf.spec, leaf.dtype, "grad", reason)
        if placed.dtype == leaf.dtype:
            return placed
        return move(rounded_gradient(placed, leaf.dtype, "grad"), leaf.spec, "grad", reason)  # the leaf is partial
    if grad.dtype != leaf.dtype:
        grad = _move_gradient(grad, replicated(grad.shape, grad.spec.mesh), leaf.dtype, "grad", reason)
    return gather(grad, "grad", reason)

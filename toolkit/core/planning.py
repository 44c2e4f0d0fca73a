"""Works out, once for each kind of call, where an op's tensors go and which ranks compute."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.comm import communicator
from toolkit.comm.base import Communicator
from toolkit.core.binding import BoundLaunch, bind
from toolkit.core.context import Context
from toolkit.core.op import Op, TensorType
from toolkit.core.precision import EXACT
from toolkit.devices.arrays import Array
from toolkit.devices.base import Device
from toolkit.devices.graph import capturing
from toolkit.dtypes import FLOATS, HALVES
from toolkit.sharding import Replicate, Spec
from toolkit.sharding.mesh import ONE_DEVICE, Mesh, common_mesh
from toolkit.sharding.result import RuleResult, explained
from toolkit.sharding.rules import EinsumRule, Shapes, Specs, mesh_of
from toolkit.sharding.spec import replicated

LAUNCHES_BEFORE_BINDING = 2  # binding costs as much as several calls, and many kinds of call are made once


@dataclass(eq=False, slots=True)
class Run:
    """One launcher call, made for the first of a set of ranks that hold the same inputs."""

    piece_index: int
    context: Context
    outputs: tuple[TensorType | None, ...]
    """Their local shapes."""
    has_work: bool
    launches: int = 0
    bound: BoundLaunch | None = None
    """What stands for the launcher once it has been called twice."""

    def launch(self, inputs: list[Array], attrs: dict[str, Any]) -> list[Array]:
        """Allocate the local outputs, and have the launcher fill them."""
        context, op, device = self.context, self.context.op, self.context.device
        if op.view:
            return [kind and inputs[0].reshape(kind.shape) for kind in self.outputs]
        outputs = [kind and device.empty(*kind) for kind in self.outputs]
        if self.has_work:
            launcher = op.launcher(device.family)
            launcher(context, *inputs, *outputs, **attrs)
            if op.binds and device.family == "cpu" and not capturing.get():
                self.launches += 1
                if self.launches == LAUNCHES_BEFORE_BINDING:
                    self.bound = bind(launcher, context, inputs, outputs, attrs)
        return outputs


@dataclass(eq=False)
class Plan:
    op: Op
    device: Device
    input_types: tuple[TensorType | None, ...]
    output_types: tuple[TensorType | None, ...]
    placed: RuleResult
    moves_inputs: bool
    runs: tuple[Run, ...]
    output_runs: tuple[tuple[int, ...], ...]
    """For each output and each rank, the run that makes its piece. Replicas name the same one."""
    precision: str
    """The float32 matmul precision when the op was called."""

    def __post_init__(self) -> None:
        op, specs, outputs = self.op, self.placed.outputs, list(enumerate(self.output_types))
        self.mesh = mesh_of(self.placed.inputs)
        self.results: list[tuple[int, Spec | None, Any, tuple[int, ...]]] = [
            (index, kind and specs[index], kind and kind.dtype, self.output_runs[index] if self.runs else ())
            for index, kind in outputs
        ]
        """For each output: its position, its Spec or None, its dtype, and its `output_runs`."""
        self.tracked = [
            index if kind is not None and kind.dtype in FLOATS else None
            for index, kind in outputs
            if op.outputs[index] not in op.constant_outputs
        ]
        """For each output for which `backward` has an argument: its position, or None if it takes no gradient."""
        self.saves = [(name, op.arguments.index(name)) for name in op.saved_for(self.input_types)]
        """The name of each value that `backward` reads, and its position among the inputs and outputs."""
        self.rounds_gradients = not op.only_copies and any(kind and kind.dtype in HALVES for _, kind in outputs)
        """Whether an output's gradient may arrive unrounded, and must be completed before `backward` sees it."""
        present = filter(None, (*self.placed.inputs, *specs))
        is_member = self.mesh.comm == "mpi" and bool(self.mesh.local_ranks)
        self.has_idle_ranks = is_member and any(spec.has_empty_shard for spec in present)
        """Whether an MPI rank may skip the launcher, and so not learn that the op reports errors."""

    @functools.cached_property
    def communicator(self) -> Communicator:
        return communicator(self.mesh)


def ask_rule(op: Op, rule: Any, given: Specs, output_shapes: Shapes, attrs: dict[str, Any]) -> RuleResult:
    """Where `rule` wants the inputs, and where it says that the outputs then are."""
    mesh = mesh_of(given)
    if mesh is ONE_DEVICE or rule is None:
        inputs = tuple(spec and replicated(spec.shape, mesh) for spec in given)
        outputs = tuple(None if shape is None else replicated(shape, mesh) for shape in output_shapes)
        return explained(inputs, outputs, given, "the op has no sharding rule").named(op.name, op.arguments)
    if isinstance(rule, EinsumRule):
        return rule.place(given, output_shapes, attrs).named(op.name, op.arguments)
    inputs, outputs = (tuple(side) for side in rule(*given, **attrs))
    shapes = [spec and spec.shape for spec in (*inputs, *outputs)]
    wanted = [*(spec and spec.shape for spec in given), *output_shapes]
    if shapes != wanted:
        raise ValueError(f"{op.name}: its rule gave Specs of shapes {shapes}, wanted {wanted}")
    return explained(inputs, outputs, given, "the op's rule asks for it").named(op.name, op.arguments)


def make_plan(
    op: Op, inputs: Sequence[tuple[Spec, np.dtype, Device] | None], attrs: dict[str, Any], rule: Any, precision: str
) -> Plan:
    if len(inputs) != len(op.inputs):
        raise TypeError(f"{op.name}: got {len(inputs)} inputs, wanted {len(op.inputs)}: {', '.join(op.inputs)}")
    present = {name: each for name, each in zip(op.inputs, inputs, strict=True) if each is not None}
    device = _shared(op, "device", {name: each[2] for name, each in present.items()})
    meshes = {name: each[0].mesh for name, each in present.items() if each[0].mesh is not ONE_DEVICE}
    mesh = _mesh_for(op, meshes)

    input_types = tuple(each and TensorType(each[0].shape, each[1]) for each in inputs)
    output_types = tuple(op.output_types(input_types, attrs))
    given = [each and each[0].on(mesh) for each in inputs]
    placed = _ask_rule_per_shard(op, rule, given, [each and each.shape for each in output_types], attrs)
    for name, old, new in zip(op.inputs, given, placed.inputs, strict=True):
        if name in op.mutates and old != new:
            raise ValueError(f"{op.name}: {name} is updated in place, so it cannot move from {old} to {new}")
    moves = any(each and each[0] != spec for each, spec in zip(inputs, placed.inputs, strict=True))
    runs = _runs(op, device, placed, output_types, precision != EXACT) if device.family != "meta" else ((), ())
    return Plan(op, device, input_types, output_types, placed, moves, *runs, precision)


def _mesh_for(op: Op, meshes: dict[str, Mesh]) -> Mesh:
    if not meshes:
        return ONE_DEVICE
    common = common_mesh(meshes.values()) or _shared(op, "mesh", meshes)
    written = {name: mesh for name, mesh in meshes.items() if name in op.mutates}
    if not written and op.mutates and common.stage_axis is not None:
        return common.whole  # what it writes lies on one device, and so in every process
    return _shared(op, "mesh", written) if written else common


def _ask_rule_per_shard(op: Op, rule: Any, given: Specs, shapes: Shapes, attrs: dict[str, Any]) -> RuleResult:
    """Along the mesh axes on which an input varies, each device runs the op by itself."""
    dims = {dim for spec in given if spec for dim in spec.varying}
    placed = ask_rule(op, rule, [spec and spec.replicated_along(dims) for spec in given], shapes, attrs)
    if not dims:
        return placed
    inputs, outputs = (tuple(spec and spec.varied(dims) for spec in side) for side in placed)
    reasons = tuple(reason or "it meets a value that varies between devices" for reason in placed.reasons)
    return dataclasses.replace(placed, inputs=inputs, outputs=outputs, reasons=reasons)


def _shared(op: Op, what: str, found: dict[str, Any]) -> Any:
    if not found:
        raise TypeError(f"{op.name}: got None for every input, wanted tensors for {', '.join(op.inputs)}")
    if len(set(found.values())) > 1:
        listing = ", ".join(f"{name} on {getattr(place, 'name', place)}" for name, place in found.items())
        raise ValueError(f"{op.name}: got {listing}; wanted one {what}")
    return next(iter(found.values()))


def _runs(
    op: Op, device: Device, placed: RuleResult, output_types: Sequence[TensorType | None], allow_tf32: bool
) -> tuple[tuple[Run, ...], tuple[tuple[int, ...], ...]]:
    specs = (*placed.inputs, *placed.outputs)
    mesh = mesh_of(specs)
    ranks = mesh.local_ranks
    written = [spec for name, spec in zip(op.inputs, placed.inputs, strict=True) if name in op.mutates and spec]

    def differ_along(some: Specs) -> list[int]:
        return [dim for dim in range(mesh.ndim) if any(spec and spec.placements[dim] != Replicate() for spec in some)]

    active = differ_along(specs)
    if any(differ_along([spec]) != active for spec in written):
        raise ValueError(f"{op.name}: a tensor that it updates in place is replicated where other inputs are split")

    runs: list[Run] = []
    run_at: dict[tuple[int, ...], int] = {}
    run_of_rank = {}
    for index, rank in enumerate(ranks):
        place = tuple(mesh.coordinates(rank)[dim] for dim in active)
        if place not in run_at:
            run_at[place] = len(runs)
            pairs = zip(placed.outputs, output_types, strict=True)
            local = tuple(
                TensorType(spec.region(rank)[1], kind.dtype) if spec and kind else None for spec, kind in pairs
            )
            has_work = any(spec and 0 not in spec.region(rank)[1] for spec in (*placed.outputs, *written))
            runs.append(Run(index, Context(op, device, specs, rank, allow_tf32), local, has_work))
        run_of_rank[rank] = run_at[place]
    output_runs = tuple(
        tuple(run_of_rank.get(spec.owner(rank), run_of_rank[rank]) for rank in ranks) if spec else ()
        for spec in placed.outputs
    )
    return tuple(runs), output_runs

"""Guesses a candidate's time and memory from one forward trace on one device, to choose which are worth a price.

No figure from here is ever reported.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any, NamedTuple

from toolkit.core.recording import recorder
from toolkit.core.tape import grad_enabled, setting
from toolkit.nn.module import Module
from toolkit.parallel.microbatch import loss_of
from toolkit.planner.candidates import Candidate, list_of, mixtures, set_recompute
from toolkit.planner.hardware import Hardware, padding_of, shape_of, traffic_of
from toolkit.planner.twins import Workload, twin_of
from toolkit.program.program import Step, present
from toolkit.program.static import trace_once
from toolkit.program.trees import flatten


class Guess(NamedTuple):
    seconds: float
    memory: float


class _Kernel(NamedTuple):
    """For one sequence."""

    kind: str
    size: int
    rate: float
    flops: float
    activation_bytes: int
    weight_bytes: int


class Screen:
    def __init__(self, model: Module, workload: Workload, hardware: Hardware, batch: int) -> None:
        self.hardware, self.batch, twin = hardware, batch, twin_of(model, keeps_plan=False)
        set_recompute(twin, False)
        for layer in mixtures(twin):
            layer.groups = 1
        layers = [each for each in list_of(twin) or () if isinstance(each, Module)]
        marks: list[tuple[int, int]] = []

        def mark(layer: Module, args: Any, *output: Any) -> None:
            tensors: list[Any] = []
            flatten(args, tensors)
            marks.append((len(recorder.get().steps), sum(each.size * each.dtype.itemsize for each in tensors[:1])))  # type: ignore[union-attr]

        for hook in (layers[0].register_forward_pre_hook, layers[-1].register_forward_hook) if layers else ():
            hook(mark)
        with setting(grad_enabled, True):
            program = trace_once(lambda *args: loss_of(twin, workload.loss, args, {}), *workload.batch(1)).forward
        (first, _), (last, self.stream_bytes) = (marks[0], marks[-1]) if marks else ((0, 0), (len(program.steps), 0))
        weights, saved = {each.base for each in program.parameters}, {each.name for each in program.saved}
        parts = program.steps[first:last], program.steps[:first] + program.steps[last:]
        self.kernels = [
            collections.Counter(filter(None, (self._kernel(step, weights) for step in part))) for part in parts
        ]
        self.saved = [
            sum(
                {
                    each.base: each.bytes_per_device
                    for step in part
                    for each in present(step.outputs)
                    if each.name in saved and each.base not in weights
                }.values()
            )
            for part in parts
        ]
        self.has_attention = any(kernel.kind == "attention" for kernel in self.kernels[0])
        experts = {getattr(layer, name) for layer in mixtures(twin) for name in layer._expert_parameters}
        self.dense, self.sparse = (
            sum(each.size for each in twin.parameters() if (each in experts) == kind) for kind in (False, True)
        )
        self.itemsize = max((each.dtype.itemsize for each in twin.parameters()), default=4)
        self.routed = sum(layer.k for layer in mixtures(twin))
        self._forward_seconds = functools.cache(self._forward)

    def _kernel(self, step: Step, weights: set[str]) -> _Kernel | None:
        if not self.hardware.seconds(step):
            return None
        traffic, rate = (
            traffic_of(step),
            self.hardware.rate({each.dtype for each in present(step.inputs)}, step.allow_tf32),
        )
        own = (
            0
            if step.op == "embedding"
            else sum(each.bytes_per_device for each in present(step.inputs) if each.base in weights)
        )
        return _Kernel(*shape_of(step), rate, step.flops * padding_of(step), traffic - own, own)

    def _forward(self, part: int, rows: float, tp: int, sequence: bool) -> float:
        """Of the layers, or of all else. `tp` shrinks half of the products' results, and half of the depths."""
        total = 0.0
        for (kind, size, rate, flops, activations, weights), count in self.kernels[part].items():
            ways = tp if kind != "other" or sequence or part else math.sqrt(tp)
            scaled = size * rows / math.sqrt(tp) if kind == "product" else size
            total += count * self.hardware.kernel_seconds(
                kind, scaled, rate, flops * rows / ways, activations * rows / ways + weights / tp
            )
        return total

    def guess(self, chosen: Candidate, layers: int) -> Guess:
        pp, dp, ep, cp, tp, is_sharded, sequence, microbatches, again, reduce_each = chosen
        rows, share, mesh = self.batch / (dp * ep * microbatches * cp), math.ceil(layers / pp) / layers, chosen.mesh
        stream, count = self.stream_bytes * rows, (self.dense + self.sparse / ep) * share / tp
        weights, passes, stored = count * self.itemsize, 3 + again, dp if is_sharded else 1

        def sending(axis: str, kind: str, size: float) -> float:
            devices = getattr(chosen, axis)
            return (
                self.hardware.collective_seconds(mesh, axis, kind, size * (devices - 1) / devices) if devices > 1 else 0
            )

        def streaming(size: float) -> float:
            return self.hardware.kernel_seconds("other", 0, 1, 0, size)

        one = passes * share * self._forward_seconds(0, rows, tp, sequence) + 3 * self._forward_seconds(
            1, rows, tp, sequence
        )
        one += (passes - 1) * share * 2 * layers * sending("tp", "all_reduce", 2 * stream)
        one += (
            (passes - 1)
            * share
            * 2
            * self.routed
            * (sending("ep", "all_to_all", stream) + sending("cp", "all_gather", stream * cp))
        )
        one += (
            share * layers * (cp > 1) * sending("cp", "ppermute", 2 * passes * stream * cp / tp) / 2
        )  # about half is hidden
        one += streaming(count * 10 / (dp if reduce_each else 1)) * (microbatches > 1)
        one = max(one, is_sharded * sending("dp", "all_gather", (2 + reduce_each) * weights))
        reduced = sending("dp", "all_reduce", (1 if is_sharded else 2) * weights) * (not reduce_each) + sending(
            "cp", "all_reduce", 2 * weights / stored
        )
        seconds = (
            (microbatches + pp - 1) * one + max(reduced - one * 2 / 3, reduced / 16) + streaming(count * 30 / stored)
        )

        gradients = weights / stored if microbatches == 1 else 4 * count / (dp if reduce_each else 1)
        saved = self.saved[0] * rows * (1 / tp if sequence else 0.3 + 0.7 / tp)
        kept = stream * layers / (tp if sequence else 1) if again else saved
        activations = min(pp, microbatches) * share * kept + 2 * saved / layers + 2 * self.saved[1] * rows / tp
        return Guess(
            seconds,
            count * (self.itemsize + (12 if self.itemsize == 2 else 2 * self.itemsize)) / stored
            + gradients
            + activations,
        )

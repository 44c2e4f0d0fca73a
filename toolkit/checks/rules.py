"""`check_rule`: does sharding change the answer?"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.checks.comparing import Noise, RuleBroken, coarsest, compare_replicas, dtypes_used, worst
from toolkit.checks.per_shard import missing_sum, runs_on_one_device
from toolkit.checks.placing import Placements, combinations, every_placement, lay_out
from toolkit.checks.report import Counterexample, Report, element, in_brief, number
from toolkit.checks.stand_ins import Forward, under_rule
from toolkit.checks.subject import Arrays, Cuts, Subject, output_gradients, shorter_cuts
from toolkit.core.apply import watcher
from toolkit.core.arguments import check_integer
from toolkit.core.op import TensorType
from toolkit.core.planning import ask_rule
from toolkit.core.tape import setting
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS, HALVES, float32
from toolkit.parallel.per_shard import on_one_device
from toolkit.parallel.shards import UnevenShardsError
from toolkit.sharding import Mesh, Replicate, Spec
from toolkit.sharding.result import RuleResult
from toolkit.sharding.spec import replicated

_GRADIENT = "{}.grad"
# A partial value's shares are 2v and -v, so each mesh axis that it is partial over makes its roundings larger.
_NOISE_PER_PARTIAL_AXIS = 1.5
_RETRIES = 4
_MAX_RANKS_SHOWN = 8


def check_rule(
    op: Any, *examples: Any, mesh: Mesh, rule: Any = None, samples: int = 300, device: str | None = None, **attrs: Any
) -> Report:
    """Run an `Op`, an op's name or a function of tensors, and its backward, on a mesh, and compare with one device.

    Every placement of the inputs and of the output gradients is tried, or a seeded sample of `samples` if there are
    more. The examples are also cut shorter, to make uneven and empty shards. `rule` stands in for an op's own,
    and may leave out absent inputs and trailing outputs. Each element is compared to within its own rounding.
    Floating-point examples get gradients; if some are tensors that require one, only those do.
    """
    if not isinstance(mesh, Mesh) or mesh.comm != "local":
        raise TypeError(f"mesh: got {mesh!r}, wanted an in-process Mesh, which lets replicas be compared")
    check_integer("samples", samples, least=1)
    subject = Subject(op, examples, attrs, device)
    if (failed := missing_sum(subject)) is not None:
        return failed
    with under_rule(subject, rule, mesh) as forward:
        report = _RuleCheck(subject, mesh, forward).run(samples)
        if not report or not any(each.dtype in HALVES for each in subject.examples.values()):
            return report
        # A rule sees no dtype, so float32 can show a mistake that the rounding of 16 bits covers.
        try:
            finer = _RuleCheck(subject.converted(HALVES, float32), mesh, forward)
        except Exception:  # the op takes no float32
            return report
        return finer.run(samples) and report


@dataclass(frozen=True)
class _Trial:
    cuts: Cuts
    placements: Mapping[str, Placements]
    """Of each input, and of each output's gradient."""


@dataclass(frozen=True)
class _Reference:
    """A run on one device."""

    given: Arrays
    results: Arrays
    seeded: tuple[str, ...]
    """The outputs that are given a gradient."""
    output_shapes: list[tuple[int, ...]]


class _RuleCheck:
    def __init__(self, subject: Subject, mesh: Mesh, forward: Forward) -> None:
        self.subject, self.mesh, self.forward = subject, mesh, forward
        self.scope = "values and gradients" if subject.differentiated else "values"
        self.has_reference = runs_on_one_device(subject)
        with dtypes_used() as dtypes:
            try:
                self.whole = self._on_one_device(subject.examples)
            except NotImplementedError as missing:
                subject.differentiated, self.scope = [], f"values (no gradients: {missing})"
                self.whole = self._on_one_device(subject.examples)
        if nans := _with_nans(self.whole.results):
            raise ValueError(f"{subject.name}: the examples give a NaN in {nans[0]} on one device; wanted none")
        self.precision = coarsest([*dtypes, *(each.dtype for each in self.whole.given.values())])
        self.reference = functools.cache(self._reference)
        self.noise = functools.cache(self._noise)

    def run(self, samples: int) -> Report:
        options = {name: every_placement(array.ndim, self.mesh) for name, array in self.whole.given.items()}
        inputs = [options[name] for name in self.subject.examples]
        others: list[Any] = [*list(options.values())[len(inputs) :], self._shapes()]
        seen: Counter[str] = Counter()
        subject = f"{self.subject.name} on {self.mesh}"
        for *placements, cuts in combinations(inputs, others, samples):
            trial = _Trial(cuts, dict(zip(options, placements, strict=True)))
            seen.update(["trials", *_hardships(self._specs(trial).values())])
            if failure := self._attempt(trial):
                summary = f"{subject} differs from one device. The smallest case found:"
                return Report(summary, seen["trials"], self._shrunk(trial, failure))
        total = math.prod(map(len, inputs))
        coverage = f"all {total:,}" if total <= samples else f"a sample of the {total:,}"
        other = (
            "one device" if self.has_reference else "itself on whole inputs (its shard_map cannot run on one device)"
        )
        return Report(
            f"{subject} matches {other} in {self.scope}.\n  {seen['trials']:,} trials of {coverage} input "
            f"placements: {seen['uneven']} with uneven shards, {seen['empty']} with empty ones, "
            f"{seen['partial']} with partial values",
            seen["trials"],
        )

    def _shapes(self) -> list[Cuts]:
        """The examples, one cut that no mesh axis divides, and each length cut to 1, which leaves shards empty."""
        sizes = [size for size in self.mesh.shape if size > 1]
        uneven: Cuts = ()
        for length in self.subject.lengths:
            shorter = next((new for new in range(length, 1, -1) if all(new % size for size in sizes)), length)
            if shorter < length and self.reference((*uneven, (length, shorter))):
                uneven = (*uneven, (length, shorter))
        tiny: list[Cuts] = [((length, 1),) for length in self.subject.lengths if self.reference(((length, 1),))]
        larger: list[Cuts] = [(), uneven] if uneven else [()]
        return larger * max(len(tiny) // len(larger), 1) + tiny  # so that about half of the trials are not tiny

    def _reference(self, cuts: Cuts) -> _Reference | None:
        """None if the op does not accept the examples cut like that."""
        if not cuts:
            return self.whole
        arrays = self.subject.cut(cuts)
        try:
            found = self._on_one_device(arrays) if arrays else None
        except Exception:
            return None
        alike = found and [(name, each.ndim) for name, each in {**found.given, **found.results}.items()]
        wanted = [(name, each.ndim) for name, each in {**self.whole.given, **self.whole.results}.items()]
        return found if found and alike == wanted and not _with_nans(found.results) else None

    def _on_one_device(self, given: Arrays) -> _Reference:
        """The output gradients are made up, unless they are given too."""
        inputs = self.subject.leaves({name: given[name] for name in self.subject.examples})
        with self.subject.running(), setting(on_one_device, [] if self.has_reference else None):
            outputs = self.subject.forward(inputs)
            seeds = {name: given.get(_GRADIENT.format(name), seed) for name, seed in output_gradients(outputs).items()}
            grads = {name: lay_out(seed, replicated(seed.shape), self.subject.device) for name, seed in seeds.items()}
            results = self._results(inputs, outputs, grads)
        given = {**given, **{_GRADIENT.format(name): seeds[name] for name in seeds}}
        return _Reference(given, results, tuple(seeds), [each.shape for each in outputs.values()])

    def _results(self, inputs: dict[str, Tensor], outputs: dict[str, Any], grads: dict[str, Tensor]) -> Arrays:
        values = {name: output.numpy() for name, output in outputs.items()}
        gradients = self.subject.backward(inputs, outputs, grads) if grads else {}
        return {**values, **{_GRADIENT.format(name): grad for name, grad in gradients.items()}}

    def _noise(self, cuts: Cuts) -> Noise:
        reference = self.reference(cuts)
        assert reference is not None
        return Noise(
            lambda given: self._on_one_device(given).results, reference.given, reference.results, self.precision
        )

    def _specs(self, trial: _Trial) -> dict[str, Spec]:
        reference = self.reference(trial.cuts)
        assert reference is not None
        return {
            name: Spec.from_placements(reference.given[name].shape, self.mesh, placements)
            for name, placements in trial.placements.items()
        }

    def _ask_rule(self, specs: Mapping[str, Spec]) -> RuleResult:
        op, attrs = self.subject.op, dict(self.subject.attrs)
        assert op is not None
        given = [specs.get(name) for name in op.inputs]
        dtypes = {name: array.dtype for name, array in self.subject.examples.items()}
        types = [TensorType(specs[name].shape, dtypes[name]) if name in dtypes else None for name in op.inputs]
        return ask_rule(op, op.rule, given, [each and each.shape for each in op.output_types(types, attrs)], attrs)

    def _attempt(self, trial: _Trial) -> Counterexample | None:
        reference, op = self.reference(trial.cuts), self.subject.op
        if reference is None:
            return None
        specs = self._specs(trial)
        try:
            if op and op.mutates:  # what is written in place cannot move, so it starts where the rule wants it
                wanted = zip(op.inputs, self._ask_rule(specs).inputs, strict=True)
                specs.update({name: spec for name, spec in wanted if spec and name in op.mutates})
            found = self._on_mesh(reference, specs)
        except Exception as error:
            if isinstance(error, UnevenShardsError) and trial.cuts:
                return None
            problem = str(error) if isinstance(error, RuleBroken) else f"it raises {type(error).__name__}: {error}"
            return Counterexample(problem, reference.given, specs)
        for name, expected in reference.results.items():
            if difference := self._difference(name, found.get(name), trial.cuts, specs):
                given = reference.given
                shown = given if name.endswith(".grad") else {each: given[each] for each in self.subject.examples}
                return Counterexample(difference, shown, specs, found.get(name), expected)
        return None

    def _on_mesh(self, reference: _Reference, specs: Mapping[str, Spec]) -> Arrays:
        placed = {name: lay_out(array, specs[name], self.subject.device) for name, array in reference.given.items()}
        for name in self.subject.differentiated:
            placed[name].requires_grad = True
        inputs = {name: placed[name] for name in self.subject.examples}
        with self.subject.running(), setting(watcher, compare_replicas):
            grads = {name: placed[_GRADIENT.format(name)] for name in reference.seeded}
            return self._results(inputs, self.forward(inputs, reference.output_shapes), grads)

    def _difference(self, name: str, found: np.ndarray | None, cuts: Cuts, specs: Mapping[str, Spec]) -> str | None:
        reference = self.reference(cuts)
        assert reference is not None
        expected = reference.results[name]
        if found is None or found.shape != expected.shape:
            return f"{name} has shape {getattr(found, 'shape', None)} on the mesh, and {expected.shape} on one device"
        noise = self.noise(cuts)
        factor = _NOISE_PER_PARTIAL_AXIS ** len({dim for spec in specs.values() for dim in spec.partial})
        excesses = noise.excess(name, found, expected, factor)
        # In 16 bits a rounding often tips a value over a kink or a tie. Unlike a mistake, that does not recur nearby.
        for _ in range(_RETRIES if self.precision in HALVES else 0):
            if worst(excesses) is not None:
                with contextlib.suppress(Exception):  # the nudge left the op's domain
                    nearby = self._on_one_device(noise.nudged(times=4))
                    again = noise.excess(name, self._on_mesh(nearby, specs)[name], nearby.results[name], factor)
                    excesses = np.where(again > 1, excesses, 0)
        where = worst(excesses)
        if where is None:
            return None
        ours, theirs = (number(each[where].item()) for each in (found, expected))
        return f"{element(name, where)} is {ours} on the mesh, and {theirs} on one device"

    def _shrunk(self, trial: _Trial, failure: Counterexample) -> Counterexample:
        """Replicate and shorten for as long as it still fails."""
        while smaller := next(((each, found) for each in self._simpler(trial) if (found := self._attempt(each))), None):
            trial, failure = smaller
        notes = [self._pieces(name, failure) for name in failure.inputs if failure.specs[name].partial]
        if self.subject.op:
            with contextlib.suppress(Exception):  # a rule that raises is already the problem that is reported
                notes.append(f"The rule says {self._ask_rule(failure.specs)!r}")
        return dataclasses.replace(failure, notes=tuple(notes))

    def _simpler(self, trial: _Trial) -> Iterator[_Trial]:
        names = list(trial.placements)
        for chosen in (names, *([name] for name in names)):
            for dim in range(self.mesh.ndim):
                placements = {
                    name: (*each[:dim], Replicate(), *each[dim + 1 :]) if name in chosen else each
                    for name, each in trial.placements.items()
                }
                if placements != trial.placements:
                    yield _Trial(trial.cuts, placements)
        yield from (_Trial(cuts, trial.placements) for cuts in shorter_cuts(self.subject, trial.cuts))

    def _pieces(self, name: str, failure: Counterexample) -> str:
        spec = failure.specs[name]
        placed = lay_out(failure.inputs[name], spec, "cpu")
        ranks = [rank for rank in range(self.mesh.size) if spec.owner(rank) == rank][:_MAX_RANKS_SHOWN]
        return f"Of {name}, " + "; ".join(f"rank {rank} holds {in_brief(placed.local(rank))}" for rank in ranks)


def _with_nans(results: Arrays) -> list[str]:
    return [name for name, values in results.items() if values.dtype in FLOATS and np.isnan(values).any()]


def _hardships(specs: Any) -> set[str]:
    found = set()
    for spec in specs:
        if spec.partial:
            found.add("partial")
        if spec.has_empty_shard:
            found.add("empty")
        if any(len({length for length, _ in spec.shard_lengths(axis)} - {0}) > 1 for axis in range(spec.ndim)):
            found.add("uneven")
    return found

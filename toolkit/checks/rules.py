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

import ml_dtypes
import numpy as np

from toolkit.checks.comparing import TOLERANCES, ReplicasDiffer, coarsest, compare_replicas, magnitude, worst_difference
from toolkit.checks.placing import Placements, combinations, every_placement, lay_out
from toolkit.checks.report import Counterexample, Report, element, in_brief, number
from toolkit.checks.subject import Arrays, Cuts, Subject, output_gradients, shorter_cuts
from toolkit.core.apply import watcher
from toolkit.core.arguments import check_integer
from toolkit.core.op import Op, TensorType
from toolkit.core.planning import ask_rule
from toolkit.core.tape import setting
from toolkit.core.tensor import Tensor
from toolkit.devices.dtypes import FLOATS
from toolkit.sharding import Mesh, Replicate, Spec
from toolkit.sharding.result import RuleResult
from toolkit.sharding.spec import replicated

_GRADIENT = "{}.grad"
_ROUNDINGS_OF_NOISE = 32
_MOST_RANKS_SHOWN = 8


def check_rule(
    op: Any, *examples: Any, mesh: Mesh, rule: Any = None, samples: int = 300, device: str | None = None, **attrs: Any
) -> Report:
    """Run an `Op`, an op's name or a function of tensors, and its backward, on a mesh, and compare with one device.

    Every placement of the inputs and of the output gradients is tried, or a seeded sample of `samples` if there are
    more. The examples are also cut shorter, to make uneven and empty shards. `rule` stands in for an op's own.
    Floating-point examples get gradients; if some are tensors that require one, only those do.
    """
    if not isinstance(mesh, Mesh) or mesh.comm != "local":
        raise TypeError(f"mesh: got {mesh!r}, wanted an in-process Mesh, which lets replicas be compared")
    check_integer("samples", samples, least=1)
    subject = Subject(op, examples, attrs, device)
    with _rule_replaced(subject.op, rule):
        return _RuleCheck(subject, mesh).run(samples)


@contextlib.contextmanager
def _rule_replaced(op: Op | None, rule: Any) -> Iterator[None]:
    if rule is None:
        yield
        return
    if op is None:
        raise TypeError("rule: got one for a function, which has none to replace; wanted an Op or an op's name")
    own, op.rule = op.rule, rule
    try:
        yield
    finally:
        op.rule = own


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


class _RuleCheck:
    def __init__(self, subject: Subject, mesh: Mesh) -> None:
        self.subject, self.mesh = subject, mesh
        self.scope = "values and gradients" if subject.differentiated else "values"
        try:
            self.whole = self._on_one_device(subject.examples)
        except NotImplementedError as missing:
            subject.differentiated, self.scope = [], f"values (no gradients: {missing})"
            self.whole = self._on_one_device(subject.examples)
        if nans := _with_nans(self.whole.results):
            raise ValueError(f"{subject.name}: the examples give a NaN in {nans[0]} on one device; wanted none")
        self.tolerance = TOLERANCES[coarsest([*self.whole.given.values(), *self.whole.results.values()])]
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
        return Report(
            f"{subject} matches one device in {self.scope}.\n  {seen['trials']:,} trials of {coverage} input "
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

    def _on_one_device(self, arrays: Arrays) -> _Reference:
        inputs = self.subject.leaves(arrays)
        with self.subject.running():
            outputs = self.subject.forward(inputs)
            seeds = output_gradients(outputs)
            grads = {name: lay_out(seed, replicated(seed.shape), self.subject.device) for name, seed in seeds.items()}
            results = self._results(inputs, outputs, grads)
        return _Reference({**arrays, **{_GRADIENT.format(name): seeds[name] for name in seeds}}, results, tuple(seeds))

    def _results(self, inputs: dict[str, Tensor], outputs: dict[str, Any], grads: dict[str, Tensor]) -> Arrays:
        values = {name: output.numpy() for name, output in outputs.items()}
        gradients = self.subject.backward(inputs, outputs, grads) if grads else {}
        return {**values, **{_GRADIENT.format(name): grad for name, grad in gradients.items()}}

    def _noise(self, cuts: Cuts) -> dict[str, float]:
        """How far one rounding of the inputs moves each result. For one that cancels to 0, nothing else is a scale."""
        reference, generator = self.reference(cuts), np.random.default_rng(0)
        assert reference is not None

        def nudged(array: np.ndarray) -> np.ndarray:
            step = float(ml_dtypes.finfo(array.dtype).eps) if array.dtype in FLOATS else 0
            return (array * (1 + step * generator.choice([-1, 1], array.shape))).astype(array.dtype) if step else array

        moved = self._on_one_device({name: nudged(reference.given[name]) for name in self.subject.examples}).results
        with np.errstate(invalid="ignore"):
            return {name: magnitude(moved[name].astype(float) - each) for name, each in reference.results.items()}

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
            problem = str(error) if isinstance(error, ReplicasDiffer) else f"it raises {type(error).__name__}: {error}"
            return Counterexample(problem, reference.given, specs)
        for name, expected in reference.results.items():
            if difference := self._difference(name, found.get(name), trial.cuts):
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
            return self._results(inputs, self.subject.forward(inputs), grads)

    def _difference(self, name: str, found: np.ndarray | None, cuts: Cuts) -> str | None:
        reference = self.reference(cuts)
        assert reference is not None
        expected = reference.results[name]
        if found is None or found.shape != expected.shape:
            return f"{name} has shape {getattr(found, 'shape', None)} on the mesh, and {expected.shape} on one device"
        allowed = self.tolerance * max(magnitude(expected), magnitude(self.whole.results[name]))
        where = worst_difference(found, expected, allowed)
        if where is not None and expected.dtype in FLOATS:
            largest = max(magnitude(each) for each in reference.results.values() if each.dtype in FLOATS)
            allowed += min(_ROUNDINGS_OF_NOISE * self.noise(cuts)[name], self.tolerance * largest)
            where = worst_difference(found, expected, allowed)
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
        ranks = [rank for rank in range(self.mesh.size) if spec.owner(rank) == rank][:_MOST_RANKS_SHOWN]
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

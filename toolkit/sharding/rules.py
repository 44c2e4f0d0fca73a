"""The one merge behind every sharding rule. It settles one mesh axis at a time: the first split that it meets wins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from toolkit.sharding.mesh import Mesh
from toolkit.sharding.notation import WHOLE, Notation
from toolkit.sharding.placements import Partial, Placement, Replicate, Shard
from toolkit.sharding.result import RuleResult
from toolkit.sharding.spec import Shape, Spec

Specs = Sequence[Spec | None]
Shapes = Sequence[Shape | None]


class EinsumRule:
    """A sharding rule given by a `Notation`, or by a function from input Specs and attributes to one."""

    def __init__(self, describe: Callable[..., Notation]) -> None:
        self.describe = describe

    def settle(self, inputs: Specs, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that shapes are inferred from. A rule overrides this if one depends on the placements."""
        return dict(attrs)

    def forward(self, *inputs: Spec | None, **attrs: Any) -> RuleResult:
        """Place the inputs and the outputs, taking the outputs' sizes from their letters."""
        shapes = _shapes(inputs)
        input_terms, output_terms = self.describe(*inputs, **attrs).letters(shapes)
        present = [
            list(zip(term, shape, strict=True))
            for term, shape in zip(input_terms, shapes, strict=True)
            if shape is not None
        ]
        sizes = {letter: size for axes in present for letter, size in axes}

        def shape_of(term: str) -> Shape:
            # A "1" has no size of its own, so it takes those of the first input's, in order.
            whole = iter([size for letter, size in present[0] if letter == WHOLE])
            return tuple(next(whole, 1) if letter == WHOLE else sizes.get(letter, 1) for letter in term)

        return self.place(inputs, [shape_of(term) for term in output_terms], attrs)

    def place(self, inputs: Specs, output_shapes: Shapes, attrs: Mapping[str, Any]) -> RuleResult:
        """Merge the splits of the inputs, and read every placement back from the letters."""
        merge = _Merge(self.describe(*inputs, **attrs), inputs, output_shapes)
        order = range(len(inputs)) if merge.notation.order is None else merge.notation.order
        merge.claim([(inputs[index], merge.input_terms[index]) for index in order], whole_axes_block=False)
        for dim, letter in merge.notation.prefer:
            if dim not in merge.letter_on and merge.may_split(letter, dim):
                merge.letter_on[dim] = letter
        return merge.result(keep_partial=True)

    def reverse(self, inputs: Specs, outputs: Specs, **attrs: Any) -> RuleResult:
        """Merge the splits of the outputs, and place the inputs so that they produce them."""
        merge = _Merge(self.describe(*inputs, **attrs), inputs, _shapes(outputs))
        mesh_of([*inputs, *outputs])
        merge.claim(list(zip(outputs, merge.output_terms, strict=True)), whole_axes_block=True)
        return merge.result(keep_partial=False)


def einsum_rule(notation: str | Callable[..., Notation], **options: Any) -> EinsumRule:
    """A rule in one line, such as ``einsum_rule("mk,kn->mn")``. The options are those of `Notation`.

    It also decorates a function that takes an op's input Specs and attributes and returns a `Notation`.
    """
    if callable(notation):
        return EinsumRule(notation)
    fixed = Notation(notation, **options)
    return EinsumRule(lambda *inputs, **attrs: fixed)


def mesh_of(specs: Specs) -> Mesh:
    """The one mesh that some Specs share."""
    for spec in specs:
        if spec is not None and not isinstance(spec, Spec):
            raise TypeError(f"inputs: got {type(spec).__name__}, wanted a Spec or None")
    meshes = list({spec.mesh: None for spec in specs if spec is not None})
    if len(meshes) != 1:
        raise ValueError(f"inputs: got the meshes {meshes}, wanted exactly one")
    return meshes[0]


def _shapes(specs: Specs) -> list[Shape | None]:
    mesh_of(specs)
    return [None if spec is None else spec.shape for spec in specs]


class _Merge:
    def __init__(self, notation: Notation, inputs: Specs, output_shapes: Shapes) -> None:
        self.notation, self.inputs, self.output_shapes = notation, inputs, output_shapes
        self.mesh = mesh_of(inputs)
        self.input_terms, self.output_terms = notation.letters(_shapes(inputs), output_shapes)
        self.letter_on: dict[int, str] = {}
        self.vetoed: dict[tuple[int, str], str] = {}

    def claim(self, tensors: Sequence[tuple[Spec | None, str]], whole_axes_block: bool) -> None:
        """Give each mesh axis to the first letter that it splits and may split."""
        for dim in range(self.mesh.ndim):
            for spec, term in tensors:
                placement = None if spec is None else spec.placements[dim]
                if not isinstance(placement, Shard):
                    continue
                letter = term[placement.axis]
                if self.may_split(letter, dim):
                    self.letter_on[dim] = letter
                if dim in self.letter_on or whole_axes_block:
                    break

    def may_split(self, letter: str, dim: int) -> bool:
        if letter == WHOLE or letter in self.notation.whole:
            return False
        dims = [*(other for other, taken in self.letter_on.items() if taken == letter), dim]
        reason = self.notation.veto and self.notation.veto(letter, tuple(self.mesh.shape[other] for other in dims))
        if reason:
            self.vetoed[dim, letter] = reason
        return not reason

    def result(self, keep_partial: bool) -> RuleResult:
        dims = range(self.mesh.ndim)
        passing = [keep_partial and self._stays_partial(dim) for dim in dims]
        inputs = tuple(
            spec
            and Spec.from_placements(spec.shape, self.mesh, [self._input(index, dim, passing[dim]) for dim in dims])
            for index, spec in enumerate(self.inputs)
        )
        outputs = tuple(
            None
            if shape is None
            else Spec.from_placements(shape, self.mesh, [self._output(term, dim, passing[dim]) for dim in dims])
            for term, shape in zip(self.output_terms, self.output_shapes, strict=True)
        )
        reasons = tuple(self._reason(*each) for each in zip(self.inputs, inputs, self.input_terms, strict=True))
        text = f"{','.join(self.input_terms)}->{','.join(self.output_terms)}"
        return RuleResult(inputs, outputs, tuple(self.inputs), text, reasons)

    def _stays_partial(self, dim: int) -> bool:
        linear = [spec for index, spec in enumerate(self.inputs) if index in self.notation.linear and spec is not None]
        partial = Partial(self.notation.reduce)
        return dim not in self.letter_on and bool(linear) and all(spec.placements[dim] == partial for spec in linear)

    def _input(self, index: int, dim: int, passing: bool) -> Placement:
        letter, term = self.letter_on.get(dim), self.input_terms[index]
        if letter is not None and letter in term:
            return Shard(term.index(letter))
        if index in self.notation.addends and isinstance(self._output(self.output_terms[0], dim, passing), Partial):
            return Partial(self.notation.reduce)
        return Partial(self.notation.reduce) if passing and index in self.notation.linear else Replicate()

    def _output(self, term: str, dim: int, passing: bool) -> Placement:
        letter = self.letter_on.get(dim)
        if letter is not None and letter in term:
            return Shard(term.index(letter))
        summed = letter is not None and letter not in self.notation.unsummed
        return Partial(self.notation.reduce) if passing or summed else Replicate()

    def _reason(self, given: Spec | None, wanted: Spec | None, term: str) -> str:
        if given is None or wanted is None:
            return ""
        reasons = []
        reduced = [
            self.mesh.axis_names[dim] for dim in given.partial if given.placements[dim] != wanted.placements[dim]
        ]
        for dim, (old, new) in enumerate(zip(given.placements, wanted.placements, strict=True)):
            name, winner = self.mesh.axis_names[dim], self.letter_on.get(dim)
            if old == new:
                continue
            if isinstance(old, Partial):
                reasons.append(f"the partial {old.reduce} over {' and '.join(reduced)} must be reduced first")
            elif isinstance(old, Shard) and (dim, term[old.axis]) in self.vetoed:
                reasons.append(self.vetoed[dim, term[old.axis]])
            elif isinstance(old, Shard) and term[old.axis] in WHOLE + self.notation.whole:
                reasons.append(f"axis {old.axis} must stay whole")
            elif isinstance(new, Partial):
                reasons.append(f"it must be added only once over {name}")
            else:
                reasons.append(f"{name} splits {winner!r} here" if winner else f"{name} splits nothing here")
        return "; ".join(dict.fromkeys(reasons))

"""Einsum notation for sharding rules: a letter for each axis, and what may be done with each letter."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolkit.sharding.placements import Partial
from toolkit.sharding.spec import Shape

WHOLE = "1"
_FORM = re.compile(r"(\.\.\.)?[A-Za-z1]*")


@dataclass(frozen=True)
class Notation:
    """How the axes of an op's inputs and outputs correspond, as in ``"mk,kn->mn"``.

    Axes with the same letter are split alike. ``1`` marks an axis that stays whole, and a leading ``...`` stands for
    axes that broadcast as in NumPy. An output that lacks a split letter is partial over that split.
    """

    text: str
    whole: str = ""
    """Letters that are never split."""
    unsummed: str = ""
    """Letters whose split leaves an output that lacks them replicated, not partial."""
    reduce: str = "sum"
    """How partial outputs combine."""
    linear: tuple[int, ...] = ()
    """Inputs in which the op is jointly linear: if all of them are partial, they stay so and so are the outputs."""
    addends: tuple[int, ...] = ()
    """Inputs that are added to the output. Where it is partial they become partial too, and so count once."""
    order: tuple[int, ...] | None = None
    """The inputs whose splits are considered, the strongest first. By default all, in argument order."""
    prefer: tuple[tuple[int, str], ...] = ()
    """Pairs of a mesh axis and the letter that it should split if no input gives it one."""
    veto: Callable[[str, tuple[int, ...]], str | None] | None = None
    """Given a letter and the sizes of the mesh axes that would split it, says why not, or returns None."""

    def __post_init__(self) -> None:
        sides = self.text.replace(" ", "").split("->")
        if len(sides) != 2 or not all(_FORM.fullmatch(term) for side in sides for term in side.split(",")):
            raise ValueError(f"notation: got {self.text!r}, wanted letters for each axis, as in 'mk,kn->mn'")
        if re.search(r"([A-Za-z])[^,>]*\1", self.text):
            raise ValueError(f"notation: got {self.text!r}, wanted no letter twice in one tensor; '1' is a whole axis")
        Partial(self.reduce)
        count = sides[0].count(",") + 1
        for name, chosen in (("linear", self.linear), ("addends", self.addends), ("order", self.order or ())):
            if not set(chosen) <= set(range(count)):
                raise ValueError(f"{name}: got {chosen}, wanted positions among the {count} inputs of {self.text!r}")

    def letters(
        self, inputs: Sequence[Shape | None], outputs: Sequence[Shape | None] | None = None
    ) -> tuple[list[str], list[str]]:
        """The letters of each input and each output, with ``...`` written out and broadcast axes marked whole."""
        input_terms, output_terms = (side.split(",") for side in self.text.replace(" ", "").split("->"))
        self._check_terms("input", input_terms, inputs)
        spare = "".join(letter for letter in string.ascii_letters if letter not in self.text)
        covered = [
            len(shape) - len(term) + 3 if shape is not None and term.startswith("...") else 0
            for term, shape in zip(input_terms, inputs, strict=True)
        ]
        leading = spare[: max(covered)]
        input_terms = [
            term.replace("...", leading[len(leading) - count :])
            for term, count in zip(input_terms, covered, strict=True)
        ]
        output_terms = [term.replace("...", leading) for term in output_terms]
        if outputs is not None:
            self._check_terms("output", output_terms, outputs)
        return _mark_broadcasts(input_terms, inputs), output_terms

    def _check_terms(self, kind: str, terms: list[str], shapes: Sequence[Shape | None]) -> None:
        if len(terms) != len(shapes):
            raise ValueError(f"{self.text!r}: got {len(shapes)} {kind}s, wanted {len(terms)}")
        for index, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
            named = len(term.removeprefix("..."))
            if shape is not None and (len(shape) < named if term.startswith("...") else len(shape) != named):
                raise ValueError(f"{self.text!r}: got shape {shape} for {kind} {index}, wanted the axes {term!r}")


def axis_letters(count: int, skip: int = 0) -> str:
    """`count` distinct letters, for rules whose notation depends on the number of axes."""
    return string.ascii_letters[skip : skip + count]


def _mark_broadcasts(terms: list[str], shapes: Sequence[Shape | None]) -> list[str]:
    stretched = {
        letter
        for term, shape in zip(terms, shapes, strict=True)
        if shape is not None
        for letter, size in zip(term, shape, strict=True)
        if size != 1
    }
    return [
        term
        if shape is None
        else "".join(
            WHOLE if size == 1 and letter in stretched else letter for letter, size in zip(term, shape, strict=True)
        )
        for term, shape in zip(terms, shapes, strict=True)
    ]

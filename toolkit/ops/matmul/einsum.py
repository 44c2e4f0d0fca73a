"""`einsum`, as transposes and products of groups of axes. No axes are merged, so each keeps its split."""

from __future__ import annotations

import string
from typing import Any, NamedTuple

import numpy as np

from toolkit.core.creation import as_tensors
from toolkit.core.tensor import Tensor
from toolkit.dtypes import FLOATS
from toolkit.ops.matmul.op import contract


class _Term(NamedTuple):
    tensor: Tensor
    letters: str

    def ordered(self, letters: str) -> Tensor:
        return self.tensor if letters == self.letters else self.tensor.transpose(list(map(self.letters.index, letters)))


def einsum(equation: str, *operands: Any) -> Tensor:
    """The sum of products that `equation` describes, such as ``"bhqd,bhkd->bhqk"``, as in NumPy and PyTorch."""
    if not isinstance(equation, str):
        raise TypeError(f"equation: got {type(equation).__name__}, wanted a string such as 'ij,jk->ik'")
    is_one_list = len(operands) == 1 and isinstance(operands[0], list | tuple) and "," in equation
    tensors = as_tensors(*(operands[0] if is_one_list else operands))
    try:
        # NumPy checks the equation and picks the order, from shapes alone. By default it would limit temporary sizes.
        shapes = [np.broadcast_to(np.int8(0), each.shape) for each in tensors]
        path = np.einsum_path(equation, *shapes, optimize=("greedy", 2**62))[0][1:]
        inputs, output = _spelled_out(equation.replace(" ", ""), tensors)
    except (ValueError, IndexError) as error:
        raise ValueError(f"einsum: {equation!r} does not fit shapes {[x.shape for x in tensors]}: {error}") from None
    terms = list(map(_diagonal, tensors, inputs))
    lengths: dict[str, int] = {}
    for tensor, letters in terms:
        lengths |= {letter: size for letter, size in zip(letters, tensor.shape, strict=True) if size != 1}
    terms = [_without_broadcast_axes(each, lengths) for each in terms]
    for positions in path:
        chosen = [terms.pop(position) for position in sorted(positions, reverse=True)]
        result = chosen.pop()
        while chosen:
            other = chosen.pop()
            result = _product(result, other, output + "".join(each.letters for each in (*terms, *chosen)))
        terms.append(result)
    return _summed(terms[0], output).ordered(output)


def _spelled_out(equation: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """The letters of each input and of the output, with unused ones in place of "..."."""
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    hidden = [tensor.ndim - len(term.replace("...", "")) for term, tensor in zip(terms, tensors, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    if len(set(output.replace(".", ""))) != len(output.replace(".", "")):
        raise ValueError("the output has a letter twice")
    inputs = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return inputs, output.replace("...", spare)


def _diagonal(tensor: Tensor, letters: str) -> _Term:
    for letter in letters:
        while letters.count(letter) > 1:
            pair = [letters.index(letter), letters.rindex(letter)]
            others = [axis for axis in range(len(letters)) if axis not in pair]
            moved = tensor.transpose([*others, *pair])
            *rest, rows, columns = moved.shape
            if rows != columns:
                raise ValueError(f"einsum: got lengths {rows} and {columns} for {letter!r} in one operand")
            tensor = moved.reshape(*rest, rows * columns)[..., :: columns + 1]
            letters = "".join(letters[axis] for axis in others) + letter
    return _Term(tensor, letters)


def _without_broadcast_axes(term: _Term, lengths: dict[str, int]) -> _Term:
    """An axis of length 1 that is longer elsewhere is as good as absent."""
    kept = [
        (letter, size)
        for letter, size in zip(term.letters, term.tensor.shape, strict=True)
        if size != 1 or letter not in lengths
    ]
    return _Term(term.tensor.reshape([size for _, size in kept]), "".join(letter for letter, _ in kept))


def _summed(term: _Term, needed: str) -> _Term:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in needed]
    return _Term(term.tensor.sum(axes), _among(term.letters, needed)) if axes else term


def _product(left: _Term, right: _Term, needed: str) -> _Term:
    left, right = _summed(left, needed + right.letters), _summed(right, needed + left.letters)
    shared = _among(left.letters, right.letters)
    batch, inner = _among(shared, needed), _without(shared, needed)
    rows, columns = _without(left.letters, shared), _without(right.letters, shared)
    if inner and left.tensor.dtype in FLOATS and right.tensor.dtype in FLOATS:
        # An operand whose groups are only swapped is read as it lies.
        flips_left, flips_right = left.letters == batch + inner + rows, right.letters == batch + columns + inner
        a = left.tensor if flips_left else left.ordered(batch + rows + inner)
        b = right.tensor if flips_right else right.ordered(batch + inner + columns)
        return _Term(contract(a, b, None, len(batch), len(inner), flips_left, flips_right), batch + rows + columns)
    letters = shared + rows + columns
    a, b = left.ordered(shared + rows), right.ordered(shared + columns)
    a = a.reshape((*a.shape, *[1] * len(columns)))
    b = b.reshape((*b.shape[: len(shared)], *[1] * len(rows), *b.shape[len(shared) :]))
    return _summed(_Term(a * b, letters), needed)


def _among(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _without(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter not in others)

"""What is being checked: an op or a function, with example inputs that can be cut down."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit import ops
from toolkit.core import registry
from toolkit.core.creation import host_values, tensor
from toolkit.core.op import Op
from toolkit.core.random import key_source
from toolkit.core.rules import rule
from toolkit.core.selected_rows import SelectedRows
from toolkit.core.tape import grad_enabled, propagate, setting
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import FLOATS, INDICES, int64

Arrays = dict[str, np.ndarray]
_PREPARED: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        ops.add_rms_norm,
        ops.grouped_matmul,
        ops.linear_cross_entropy,
        ops.rope,
        ops.split_layer_norm,
        ops.split_rms_norm,
    )
}
"""These names mean the functions, which take other arguments than the ops behind them."""
Cuts = tuple[tuple[int, int], ...]
"""Pairs of a length and a shorter one. Axes of equal length are cut alike, since the op may need them equal."""


class Subject:
    def __init__(self, op: Any, examples: Sequence[Any], attrs: Mapping[str, Any], device: str | None) -> None:
        if not isinstance(op, str) and not callable(op):
            raise TypeError(f"op: got {type(op).__name__}, wanted an Op, an op's name or a function of tensors")
        if isinstance(op, str) and op in _PREPARED and not registry.is_users(op):
            op = _PREPARED[op]
        self.op = rule(op).op if isinstance(op, str | Op) else None
        self.function: Callable[..., Any] = self.op or op
        self.name = self.op.name if self.op else getattr(op, "__name__", "the function")
        names = self.op.inputs if self.op else _parameter_names(op, len(examples))
        if len(examples) > len(names):
            raise TypeError(f"{self.name}: got {len(examples)} inputs, wanted {len(names)}: {', '.join(names)}")
        self._arguments, self.attrs = dict(itertools.zip_longest(names, examples)), attrs
        passed_on = type(None) if self.op else type(None) | numbers.Number | str
        self.examples: Arrays = {
            name: host_values(value, name=name)
            for name, value in self._arguments.items()
            if not isinstance(value, passed_on)
        }
        if not self.examples:
            raise ValueError(f"{self.name}: got no example arrays, wanted one for each of its tensor inputs")
        tensors = {name: value for name, value in self._arguments.items() if isinstance(value, Tensor)}
        self.device = get_device(device or next((value.device for value in tensors.values()), None)).name
        floats = [name for name, array in self.examples.items() if array.dtype in FLOATS]
        chosen = [name for name, value in tensors.items() if value.requires_grad]
        self.differentiated = [] if self.op and self.op.mutates else chosen or floats

    @property
    def lengths(self) -> list[int]:
        """The lengths that can be cut, longest first."""
        return sorted({size for array in self.examples.values() for size in array.shape if size > 1}, reverse=True)

    def cut(self, cuts: Cuts) -> Arrays | None:
        """The examples with shorter axes; None if that could leave one of their indices out of range."""
        largest = [array.max() for array in self.examples.values() if array.dtype in INDICES and array.size]
        if any(new <= index < old for old, new in cuts for index in largest):
            return None
        shorter = dict(cuts)
        return {
            name: array[*(slice(shorter.get(size)) for size in array.shape), ...]
            for name, array in self.examples.items()
        }

    def converted(self, old: Sequence[np.dtype], new: np.dtype) -> Subject:
        """The same, with the examples of some dtypes in another."""
        other = copy.copy(self)
        other.examples = {name: each.astype(new) if each.dtype in old else each for name, each in self.examples.items()}
        return other

    def leaves(self, arrays: Arrays) -> dict[str, Tensor]:
        return {name: tensor(array, None, self.device, name in self.differentiated) for name, array in arrays.items()}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Gradients are on, and random ops draw the same bits as in every other run. The user's seed is untouched."""
        calls = itertools.count()
        with setting(grad_enabled, True), setting(key_source, lambda device: tensor([0, next(calls)], int64, device)):
            yield

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """The outputs by name, and the inputs that were written to."""
        found = self.function(*{**self._arguments, **inputs}.values(), **self.attrs)
        outputs = list(found) if isinstance(found, tuple | list) else [found]
        names = self.op.outputs if self.op else ["out"] if len(outputs) == 1 else map("out{}".format, itertools.count())
        results = dict(zip(names, outputs, strict=False))
        results.update({name: value for name, value in inputs.items() if value._version.writes})
        results = {name: value for name, value in results.items() if isinstance(value, Tensor | SelectedRows)}
        if not results:
            raise TypeError(f"{self.name}: it gave {type(found).__name__}, wanted a tensor or a tuple of them")
        return results

    def backward(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Any], grads: Mapping[str, Tensor]) -> Arrays:
        """The gradient of each differentiated input, given those of some outputs."""
        reached = propagate([outputs[name] for name in grads], list(grads.values()))
        by_leaf = {id(leaf): grad for leaf, grad in reached}

        def dense(leaf: Tensor) -> np.ndarray:
            grad = by_leaf.get(id(leaf))
            if grad is None:
                return np.zeros(leaf.shape, leaf.dtype)
            return (grad.placed_like(leaf) if isinstance(grad, SelectedRows) else grad).numpy().astype(leaf.dtype)

        return {name: dense(inputs[name]) for name in self.differentiated}


def output_gradients(outputs: Mapping[str, Any]) -> Arrays:
    """Seeded values for each output that has a gradient. They are sixteenths, which every dtype holds, and not 0."""
    generator = np.random.default_rng(0)
    choices = np.concatenate([np.arange(4, 25), -np.arange(4, 25)]) / 16
    return {
        name: np.asarray(generator.choice(choices, output.shape)).astype(output.dtype)
        for name, output in outputs.items()
        if isinstance(output, Tensor) and output.requires_grad
    }


def shorter_cuts(subject: Subject, cuts: Cuts) -> Iterator[Cuts]:
    """Ways to shorten one length further, the boldest first."""
    for length in subject.lengths:
        now = dict(cuts).get(length, length)
        for new in sorted({1, 2, 3, *(now - (now >> bits) for bits in range(1, now.bit_length()))}):
            if 1 <= new < now:
                yield tuple(sorted({**dict(cuts), length: new}.items()))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input{index}" for index in range(len(names), count))][:count]

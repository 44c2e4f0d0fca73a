"""`Program`: a list of steps over named values, which prints itself and knows its memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from toolkit.core.tensor import Tensor
from toolkit.display import Displayable
from toolkit.sharding import Spec
from toolkit.sharding.placements import Placement


@dataclass(frozen=True)
class Value:
    """A tensor of a program, without its data."""

    name: str
    spec: Spec
    dtype: np.dtype
    device: str
    base: str
    """The value whose memory this one uses: its own name, unless it is a view."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def placements(self) -> list[Placement]:
        return list(self.spec.placements)

    @functools.cached_property
    def bytes_per_device(self) -> int:
        """The size of the largest piece, which rank 0 holds."""
        return math.prod(self.spec.region(0)[1]) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{self.spec}"


@dataclass(frozen=True)
class Step:
    """One op, or one step of a reshard, whose `op` is then such as "all_reduce" or "slice_shard"."""

    op: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    run: Callable[..., Sequence[Any]] = field(repr=False)
    """From the input tensors to the output tensors, off the tape."""
    phase: str = "forward"
    attrs: Mapping[str, Any] = field(default_factory=dict)
    mutates: tuple[Value, ...] = ()
    flops: int = 0
    """For the global shapes."""
    flops_per_device: int = 0
    collective: str | None = None
    """Set if the step communicates; `mesh_axis`, `bytes_per_device` and `reason` are then as in the ledger."""
    mesh_axis: str | None = None
    bytes_per_device: int = 0
    reason: str = ""
    origin: Any = field(default=None, repr=False)
    """The `Op`, or the reshard's step and its cause."""
    allow_tf32: bool = False
    bucket: int | None = field(default=None, repr=False)
    """Neighbours with the same number start together, and run beside the steps that follow."""
    plan: Any = field(default=None, repr=False)

    @property
    def transfer(self) -> tuple[Any, int, Any]:
        """Of a collective, for the ledger: the reshard's step, its bytes over the whole mesh, and its cause."""
        (exchange, cause), (source, *_, result) = self.origin, present((*self.inputs, *self.outputs))
        return exchange, exchange.bytes_sent(source.dtype.itemsize, result.dtype.itemsize), cause

    def __str__(self) -> str:
        arguments = [value.name for value in present(self.inputs)]
        arguments += [f"{name}={value}" for name, value in self.attrs.items() if not _is_off(value)]
        results = ", ".join(map(str, present(self.outputs)))
        text = f"{results}{' = ' * bool(results)}{self.op}({', '.join(arguments)})"
        if self.mesh_axis:
            sent = f", {self.bytes_per_device:,} bytes a device" if self.collective else ""
            return f"{text}  # over {self.mesh_axis}{sent}; {self.reason}"
        return f"{text}  # updates {_names(self.mutates)}" if self.mutates else text


@dataclass(frozen=True, eq=False, repr=False)
class Program(Displayable):
    """What one pass of a traced call does."""

    name: str
    inputs: tuple[Value, ...]
    """The arguments of a forward program; the output gradients of a backward one."""
    parameters: tuple[Value, ...]
    """The tensors that it reads and that outlive the call: weights, optimizer state, constants."""
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    saved: tuple[Value, ...] = ()
    """What a forward program keeps for backward."""
    restored: tuple[Value, ...] = ()
    """What a backward program finds in the scope, parameters aside."""

    @functools.cached_property
    def devices(self) -> tuple[str, ...]:
        made = (value for step in self.steps for value in present(step.outputs))
        return tuple(dict.fromkeys(value.device for value in (*self.inputs, *self.parameters, *self.restored, *made)))

    @functools.cached_property
    def fed_names(self) -> tuple[str, ...]:
        return tuple(value.name for value in (*self.inputs, *self.parameters))

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)

    @property
    def collectives(self) -> list[Step]:
        return [step for step in self.steps if step.collective]

    @property
    def parameter_bytes(self) -> int:
        """What the parameters take on one device."""
        return _bytes(self.parameters)

    @property
    def saved_bytes(self) -> int:
        """What backward's needs take on one device, parameters aside: the activation memory."""
        return _bytes(self._temporary(self.saved))

    @functools.cached_property
    def memory(self) -> tuple[int, ...]:
        """For each step, the bytes that one device holds while it runs, parameters and kernels' scratch aside."""
        live = {value.name: value for value in self._temporary((*self.inputs, *self.restored))}
        users: dict[str, set[str]] = {}
        total, totals = 0, []

        def hold(values: Iterable[Value]) -> int:
            added = 0
            for value in values:
                added += 0 if users.get(value.base) else value.bytes_per_device
                users.setdefault(value.base, set()).add(value.name)
                live[value.name] = value
            return added

        total += hold(list(live.values()))
        # The caller holds the inputs throughout.
        kept = {value.name for value in (*self.inputs, *self.outputs, *self.saved)}
        for step, dead in zip(self.steps, self.last_uses(kept), strict=True):
            total += hold(self._temporary(present(step.outputs)))
            totals.append(total)
            for value in (live.pop(name) for name in dead if name in live):
                users[value.base].remove(value.name)
                total -= 0 if users[value.base] else value.bytes_per_device
        return tuple(totals)

    @property
    def peak_bytes(self) -> int:
        return max(self.memory, default=0)

    def last_uses(self, kept: Iterable[str]) -> list[list[str]]:
        """For each step, the names of the values that no later step reads and that are not `kept`."""
        needed, dead = set(kept), []
        for step in reversed(self.steps):
            names = dict.fromkeys(value.name for value in present((*step.inputs, *step.outputs)))
            dead.append([name for name in names if name not in needed])
            needed.update(names)
        return dead[::-1]

    @functools.cached_property
    def _parameter_names(self) -> set[str]:
        return {value.base for value in self.parameters}

    def _temporary(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if value.base not in self._parameter_names]

    def __repr__(self) -> str:
        groups = {"input": self.inputs, "parameter": self.parameters, "from forward": self.restored}
        lines = [f"{kind} {value}" for kind, values in groups.items() for value in values]
        lines += map(str, self.steps)
        if self._temporary(self.saved):
            lines.append(f"save {_names(self._temporary(self.saved))}")
        lines.append(f"return {_names(self.outputs)}".rstrip())
        return "\n  ".join([f"{self.name}:", *lines])


def present(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in values if value is not None]


def check_tensors(argument: str, tensors: Sequence[Any], values: Sequence[Value]) -> None:
    """`tensors` must be just what a program was traced for."""
    if not isinstance(tensors, list | tuple) or len(tensors) != len(values):
        got = len(tensors) if isinstance(tensors, list | tuple) else type(tensors).__name__
        raise ValueError(f"{argument}: got {got}, wanted a list of {len(values)} tensors")
    for tensor, value in zip(tensors, values, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument}: got {type(tensor).__name__} for {value.name}, wanted a tensor")
        if (tensor.spec, tensor.dtype, tensor.device) != (value.spec, value.dtype, value.device):
            got, wanted = (f"{each.dtype}{each.spec} on {each.device}" for each in (tensor, value))
            meshes = f" ({tensor.mesh} against {value.spec.mesh})" if got == wanted else ""
            raise ValueError(f"{argument}: got {got} for {value.name}, wanted {wanted}{meshes}")


def _is_off(attribute: Any) -> bool:
    return attribute is None or attribute is False


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def _bytes(values: Iterable[Value]) -> int:
    return sum({value.base: value.bytes_per_device for value in values}.values())

"""Takes a `cpu` launcher's own work out of a call that is made again and again.

Which kernels a launcher calls, and with which sizes, depends only on the plan: a replayed graph relies on that too.
So it runs once more on stand-in arrays, and its steps are noted. Later calls make those steps with their own arrays.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.core.context import Context
from toolkit.core.op import Launcher
from toolkit.devices.cpu import CpuDevice, array_layout
from toolkit.devices.threads import is_worth_threads, run_in_parallel
from toolkit.jit.numba_compat import entry_point

MAX_BYTES = 16 << 20
"""In a call's arrays and scratch. Beyond it, the kernels' time hides the launcher's, and scratch is freed early."""

Picker = Callable[[list[Any]], Sequence[Any]]


class BoundLaunch:
    """A list of values that begins with the call's inputs, and steps ``values[i] = function(*some values)``.

    A step allocates an output or scratch, makes a view or a tuple, or calls a kernel.
    """

    def __init__(self, input_count: int, attrs: dict[str, Any]) -> None:
        self._input_count = input_count
        self._later: list[Any] = []  # the values after the inputs: constants, and None for the result of a step
        self._steps: list[tuple[int, Callable[..., Any], Picker]] = []
        self._outputs = _picker([])
        # Calls share a plan if their attributes are equal, as 0.0 and -0.0 are, or (1,) and (1.0,).
        self._spellings = [(name, repr(value)) for name, value in attrs.items() if _has_equals(value)]

    def add_constant(self, value: Any) -> int:
        self._later.append(value)
        return self._input_count + len(self._later) - 1

    def add_step(self, function: Callable[..., Any], arguments: Sequence[int]) -> int:
        self._steps.append((self.add_constant(None), function, _picker(arguments)))
        return self._steps[-1][0]

    def set_outputs(self, indices: Sequence[int]) -> None:
        self._outputs = _picker(indices)

    def run(self, arrays: list[Any], attrs: dict[str, Any]) -> Sequence[Any] | None:
        """The outputs; or None, with nothing done, if the attributes are not exactly those that it was bound for."""
        for name, spelling in self._spellings:
            if repr(attrs[name]) != spelling:
                return None
        values = arrays + self._later
        for index, function, pick in self._steps:
            values[index] = function(*pick(values))
        return self._outputs(values)


def _picker(indices: Sequence[int]) -> Picker:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))  # not a bare value


def _has_equals(value: Any) -> bool:
    return isinstance(value, tuple) or (isinstance(value, float | np.floating) and value == 0)


def bind(
    launcher: Launcher, context: Context, inputs: Sequence[Any], outputs: Sequence[Any], attrs: dict[str, Any]
) -> BoundLaunch | None:
    """The launcher's steps for arrays like these; None if it is not worth it, or if they are not all that it does."""
    if sum(array.nbytes for array in (*inputs, *outputs) if array is not None) > MAX_BYTES:
        return None
    bound, noting = BoundLaunch(len(inputs), attrs), copy.copy(context)
    device = noting.device = _NotingDevice(context.device, bound)
    made = [None if each is None else device.empty(each.shape, each.dtype) for each in outputs]
    bound.set_outputs(list(map(device.index_of, made)))
    try:
        launcher(noting, *map(device.stand_in_for, inputs, range(len(inputs))), *made, **attrs)
    except ValueError:  # it writes to an array itself, and the stand-ins are read-only
        return None
    nbytes = sum(array.nbytes for array, _ in device.stand_ins.values())
    # A stand-in that stays alive reaches a kernel by some other way than its arguments, such as a closure.
    watched: list[Any] = [weakref.ref(device), *(weakref.ref(array) for array, _ in device.stand_ins.values())]
    del noting, device, made
    return bound if nbytes <= MAX_BYTES and all(find() is None for find in watched) else None


class _NotingDevice(CpuDevice):
    """Runs nothing: allocations and kernel calls become steps of `bound`."""

    def __init__(self, device: CpuDevice, bound: BoundLaunch) -> None:
        self._device, self._bound, self.errors = device, bound, device.errors
        self.stand_ins: dict[int, tuple[np.ndarray, int]] = {}
        """By `id`: each array, and its index among the values."""

    def stand_in_for(self, array: np.ndarray | None, index: int) -> np.ndarray | None:
        return None if array is None else self._stand_in(array.shape, array.dtype, index)

    def _stand_in(self, shape: tuple[int, ...], dtype: np.dtype, index: int) -> np.ndarray:
        array = np.empty(shape, dtype)
        array.flags.writeable = False
        self.stand_ins[id(array)] = (array, index)
        return array

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        constants = list(map(self._bound.add_constant, array_layout(shape, dtype)))
        return self._stand_in(shape, dtype, self._bound.add_step(self._device.pool.lend, constants))

    def run(self, kernel: Callable[..., Any], *args: Any) -> None:
        self._bound.add_step(entry_point(kernel, args), list(map(self.index_of, args)))

    def parallel(self, kernel: Callable[..., None], count: int, *args: Any, cost: int) -> None:
        if count and not is_worth_threads(cost):
            self.run(kernel, 0, count, *args)
        elif count:
            self.run(run_in_parallel, entry_point(kernel, (0, count, *args)), count, args, cost)

    def _owner(self, value: Any) -> tuple[np.ndarray, int] | None:
        """The stand-in that `value` is, or is a view of."""
        if not isinstance(value, np.ndarray):
            return None
        return self.stand_ins.get(id(value if value.base is None else value.base))

    def _is_constant(self, value: Any) -> bool:
        return all(map(self._is_constant, value)) if isinstance(value, tuple) else self._owner(value) is None

    def index_of(self, value: Any) -> int:
        bound = self._bound
        if self._is_constant(value):
            return bound.add_constant(value)
        if isinstance(value, tuple):
            make = getattr(type(value), "_make", tuple)
            return bound.add_step(lambda *items: make(items), list(map(self.index_of, value)))
        array, index = self._owner(value)  # type: ignore[misc]
        is_whole = value.dtype == array.dtype and value.size == array.size and value.flags.c_contiguous
        if is_whole and value.shape == array.shape:
            return index
        if is_whole and value.ndim == 1:
            return bound.add_step(np.ndarray.ravel, [index])
        if is_whole:
            return bound.add_step(np.ndarray.reshape, [index, bound.add_constant(value.shape)])
        offset = value.ctypes.data - array.ctypes.data if value.size else 0
        shape, dtype, *place = map(bound.add_constant, (value.shape, value.dtype, offset, value.strides))
        return bound.add_step(np.ndarray, [shape, dtype, index, *place])

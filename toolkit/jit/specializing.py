"""From a `@cuda.jit` kernel and a launch's arguments to PTX. `cuda` and the emulator both come this way."""

import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit import interrupts
from toolkit.dtypes import bfloat16
from toolkit.jit import compiler, compiling, numba_compat
from toolkit.jit.compile_errors import compile_error
from toolkit.jit.limits import Architecture
from toolkit.jit.pointers import Pointers
from toolkit.jit.tensor_map import TensorMap

SCALARS = (type(None), int, float, complex, enum.Enum, np.number, np.bool_, np.datetime64, np.void)
ArrayTyper = Callable[[str, Any], Any]


class Specialization(NamedTuple):
    ptx: str
    argtypes: tuple[Any, ...]
    names: tuple[str, ...]


def announce(kernel: Any, device: str) -> Any:
    """The compile notice for a kernel. Raises if it is none, or if there is no compiler."""
    if problem := compiler.missing_compiler():
        raise ImportError(problem)
    if not numba_compat.is_kernel(kernel):
        text = " or PTX text" if device == "emulator" else ""
        raise TypeError(f"the kernel is {kernel!r}; wanted a @cuda.jit kernel (not a device function){text}")
    return compiling.announce(f"{compiling.kernel_name(kernel.py_func)} for the {device}")


def specialize(
    kernel: Any, args: Sequence[Any], type_array: ArrayTyper, compute_capability: Architecture
) -> Specialization:
    """``type_array(name, value)`` types, or refuses, each argument that is no scalar or tuple."""
    names = tuple(inspect.signature(kernel.py_func).parameters)
    if len(args) != len(names):
        problem = f"{kernel.py_func.__name__} takes {len(names)} arguments ({', '.join(names)}); got {len(args)}"
        raise compile_error(TypeError(problem), kernel)
    with interrupts.deferred():  # typing imports more of Numba
        argtypes = tuple(_argument_type(name, value, type_array) for name, value in zip(names, args, strict=True))
    try:
        return Specialization(compiler.compile_kernel(kernel, argtypes, compute_capability), argtypes, names)
    except Exception as error:
        raise compile_error(error, kernel) from None


def _argument_type(name: str, value: Any, type_array: ArrayTyper) -> Any:
    from numba.cuda import types

    from toolkit.jit.tensor_map_type import TensorMapType

    if isinstance(value, TensorMap):
        return TensorMapType(array_type(name, value.array.dtype, 1, "C").dtype, value.box, value.swizzle)
    if type(value) is Pointers:
        return types.UniTuple(types.CPointer(type_array(name, value.arrays[0]).dtype), len(value.arrays))
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_argument_type(name, item, type_array) for item in value], type(value))
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise ValueError(f"argument `{name}` is {value}; wanted an integer that fits 64 bits")
    return numba_compat.scalar_type(value) if isinstance(value, SCALARS) else type_array(name, value)


def array_type(name: str, dtype: np.dtype, ndim: int, layout: str, readonly: bool = False) -> Any:
    if dtype == bfloat16:  # Numba has no such type, so `tk.kernel` takes uint16 for it
        dtype = np.dtype(np.uint16)
    if dtype.kind not in "biufcmMV" or dtype.hasobject or not dtype.isnative:
        raise TypeError(f"argument `{name}` has dtype {dtype}; wanted numbers in this machine's byte order")
    if dtype.kind == "V" and dtype.names is None:
        raise TypeError(f"argument `{name}` has dtype {dtype}, which Numba lacks; pass a view as integers")
    return numba_compat.array_type(dtype, ndim, layout, readonly)

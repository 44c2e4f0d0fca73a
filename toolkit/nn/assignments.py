"""Reads from a layer's own code whether a tensor that it stores is state, or only a result that it keeps."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from typing import Any

from toolkit.core.tensor import Tensor
from toolkit.nn.nesting import members
from toolkit.program.wrapper import unwrapped

_RUNNING_METHODS = ("forward", "__call__", "loss")
_OPCODES = {"LOAD": ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"), "STORE": ("STORE_ATTR",)}


def running_call(layers: type, owner: Any, name: str) -> list[Tensor] | None:
    """The tensors among the arguments of the method that is running, if what it stores there may be a mere result.

    That is so of `forward` and `loss`. Any other may be a setter, so it counts only if no other method reads the name.
    The stack is read because methods are called directly, and so that a call costs nothing.
    """
    methods = []
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        code = frame.f_code
        if code.co_name not in (*_RUNNING_METHODS, "__init__"):
            methods += [frame] if code.co_name != "__setattr__" else []
        elif isinstance(_first_argument(frame), layers):
            return None if code.co_name == "__init__" else _tensor_arguments(frame)
    # Before Python 3.13, reading a frame's variables keeps their values alive, so others' frames are left alone.
    classes = {base.__qualname__ for kind in _subclasses(layers) for base in kind.__mro__ if base not in layers.__mro__}
    for frame in (each for each in methods if each.f_code.co_qualname.rpartition(".")[0] in classes):
        if isinstance(layer := _first_argument(frame), layers):
            others = {*_methods(type(layer), layers), *_methods(type(owner), layers)} - {frame.f_code}
            return None if any(name in _names_used(each, "LOAD") for each in others) else _tensor_arguments(frame)
    return None


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [each for child in children for each in (child, *_subclasses(child))]


def _first_argument(frame: types.FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _tensor_arguments(frame: types.FrameType) -> list[Tensor]:
    code, scope = frame.f_code, frame.f_locals
    values = [scope.get(name) for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]]
    return [each for _, each in members("", values, Tensor)]


def _methods(kind: type, layers: type) -> list[types.CodeType]:
    """The code of the methods and properties that a class adds to `layers`, but for `__init__`."""
    added = (vars(base) for base in kind.__mro__ if base not in layers.__mro__)
    values = (each for attributes in added for key, each in attributes.items() if key != "__init__")
    functions = (unwrapped(each.fget if isinstance(each, property) else each) for each in values)
    return [inspect.unwrap(each).__code__ for each in functions if isinstance(each, types.FunctionType)]


@functools.lru_cache(maxsize=1024)
def _names_used(code: types.CodeType, action: str) -> frozenset[str]:
    """The attributes that it may "LOAD" or "STORE", also in its inner functions. A string may serve `getattr`."""
    found = [each.argval for each in dis.get_instructions(code) if each.opname in _OPCODES[action]]
    inner = (_names_used(each, action) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(each for each in found if isinstance(each, str)).union(*inner)


def caller_has_read(name: str) -> bool:
    """Whether the function that is setting this attribute reads it on an earlier line, or on the same one."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "__setattr__":
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name == "__setattr__":
        frame = frame.f_back
    if frame is None:
        return False
    earlier = [each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti]
    asks = not {"hasattr", "getattr"}.isdisjoint(frame.f_code.co_names)
    for before, each in itertools.pairwise(earlier):
        is_own_attribute = each.opname == "LOAD_ATTR" and before.opname != "LOAD_ATTR"
        if each.argval == name and (is_own_attribute or (asks and each.opname == "LOAD_CONST")):
            return True
    return False


def is_set_by_method(layers: type, kind: type, name: str) -> bool:
    """Whether a method of the class, other than `__init__`, assigns to that attribute."""
    return any(name in _names_used(each, "STORE") for each in _methods(kind, layers))

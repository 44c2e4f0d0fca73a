"""A `TensorMap` inside a kernel: its Numba type, and its parameter in the PTX."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import models, register_model

from toolkit.jit.tensor_map import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES


class TensorMapType(types.Type):
    """Its value is the generic address of the map."""

    def __init__(self, dtype: Any, box: tuple[int, ...], swizzle: int) -> None:
        self.dtype, self.box, self.swizzle = dtype, box, swizzle
        name = "bfloat16" if dtype == types.uint16 else dtype
        super().__init__(f"TensorMap({name}, box {' x '.join(map(str, box))}, swizzle {swizzle})")


@register_model(TensorMapType)
class _TensorMapModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: TensorMapType) -> None:
        super().__init__(manager, kind, ir.IntType(64))


def _parameter_owners(argtypes: Sequence[Any]) -> Iterator[Any]:
    """For each of a kernel's scalar parameters, the type that it is a part of."""
    for kind in argtypes:
        if isinstance(kind, types.BaseTuple):
            yield from _parameter_owners(kind)
        else:
            yield from [kind] * (
                5 + 2 * kind.ndim if isinstance(kind, types.Array) else 1 + isinstance(kind, types.Complex)
            )


def take_maps_by_value(ptx: str, argtypes: Sequence[Any]) -> str:
    """Make each map a `__grid_constant__` parameter, which Numba lacks, and each load of it yield its address.

    A map in global memory would need an upload for each launch, which a graph cannot capture, and a fence.
    """
    numbers = [str(at) for at, kind in enumerate(_parameter_owners(argtypes)) if isinstance(kind, TensorMapType)]
    if not numbers:
        return ptx
    (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    name = rf"({re.escape(entry)}_param_(?:{'|'.join(numbers)}))\b"
    by_value = rf".param .align {TENSOR_MAP_ALIGNMENT} .b8 \1[{TENSOR_MAP_BYTES}]"
    ptx, declared = re.subn(rf"\.param \.[ub]64 {name}", by_value, ptx)
    ptx = re.sub(
        rf"ld\.param(?:::entry)?\.[ub]64\s+(%\w+), \[{name}\];", r"mov.b64 \1, \2; cvta.param.u64 \1, \1;", ptx
    )
    if declared != len(numbers) or re.search(rf"\[{name}", ptx):
        raise RuntimeError("NVIDIA's compiler passed a TensorMap in a way that the toolkit does not know")
    return ptx

"""Numba types for one vector register, and the LLVM helpers that the other `simd` modules share."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
CACHE_LINE = 64

# Numba adds a kernel's fastmath flags to every instruction that has none. Giving ours this one
# allows fused multiply-adds and keeps reassociation, which would break `exp`, out of vector code.
FLAGS = ("contract",)

_PROBE = """
define <16 x float> @probe(<16 x float> %value) {
  %twice = fadd <16 x float> %value, %value
  ret <16 x float> %twice
}
"""


def register_file(triple: str, cpu_name: str, features: str) -> tuple[int, int]:
    """The bytes in a vector register of this target, and how many registers it has.

    A processor's name implies features that its feature string leaves out, so we compile one wide
    addition and look at the registers that LLVM chose.
    """
    if not triple.startswith("x86"):
        return 16, 32
    machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, features)
    assembly = machine.emit_assembly(binding.parse_assembly(_PROBE))
    if "zmm" in assembly:
        return 64, 32
    return (32 if "ymm" in assembly else 16), 16


VECTOR_BYTES, REGISTERS = register_file(*cpu_target.target_context.codegen().magic_tuple())


class Vector(types.Type):
    """As many float32 or float64 values as fill a register."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.itemsize = dtype.bitwidth // 8
        self.lanes = VECTOR_BYTES // self.itemsize
        self.element = ir.FloatType() if self.itemsize == 4 else ir.DoubleType()
        self.llvm = ir.VectorType(self.element, self.lanes)
        self.suffix = f"v{self.lanes}f{dtype.bitwidth}"
        super().__init__(f"Vector({dtype}x{self.lanes})")


class Mask(types.Type):
    """One truth value a lane."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.llvm = ir.VectorType(I1, lanes)
        super().__init__(f"Mask({lanes})")


@register_model(Vector)
@register_model(Mask)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector | Mask) -> None:
        super().__init__(manager, numba_type, numba_type.llvm)


def vector_like(like: Any) -> Vector:
    """The vector type for the elements of an array, a pointer, a vector or a scalar."""
    dtype = getattr(like, "dtype", like)
    if dtype not in (types.float32, types.float64):
        raise TypeError(f"vectors hold float32 or float64, got {like}")
    return Vector(dtype)


def common_vector(*operands: Any) -> Vector | None:
    """The one vector type among operands that are all vectors or numbers, if there is one."""
    vectors = {operand for operand in operands if not isinstance(operand, types.Number)}
    only = vectors.pop() if len(vectors) == 1 else None
    return only if isinstance(only, Vector) else None


def constant(element: ir.Type, values: Sequence[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(undefined, value, I32(0))
    return builder.shuffle_vector(first, undefined, constant(I32, [0] * lanes))


def as_vectors(
    context: Any, builder: ir.IRBuilder, vector: Vector, kinds: Sequence[Any], values: Sequence[Any]
) -> list[ir.Value]:
    """Scalars take the vector's dtype, so `x * 0.5` never widens float32."""
    return [
        value
        if isinstance(kind, Vector)
        else splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def multiply_add(builder: ir.IRBuilder, vector: Vector, *operands: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.{vector.suffix}", vector.llvm, *operands)


def pick(builder: ir.IRBuilder, comparison: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """`left` where the comparison holds, else `right`: one max or min instruction."""
    return builder.select(builder.fcmp_ordered(comparison, left, right, flags=FLAGS), left, right)


def fold_lanes(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., Any]) -> ir.Value:
    """Combine the two halves of a vector until one lane is left."""
    while (half := value.type.count // 2) > 0:
        low, high = (
            builder.shuffle_vector(value, value, constant(I32, range(first, first + half))) for first in (0, half)
        )
        value = combine(low, high)
    return builder.extract_element(value, I32(0))


def element_address(context: Any, builder: ir.IRBuilder, kind: Any, memory: Any, index: Any) -> Any:
    """The address of flat element `index` of a C-contiguous array, or of `pointer[index]`."""
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"vector accesses need a C-contiguous array, got {kind}")
        memory = context.make_array(kind)(context, builder, memory).data
    return builder.gep(memory, [index], inbounds=True)


def vector_pointer(builder: ir.IRBuilder, vector: Vector, address: ir.Value) -> ir.Value:
    """Pointers have a type in LLVM 15 (Numba 0.61), which must be that of the value loaded or stored."""
    return builder.bitcast(address, vector.llvm.as_pointer())


def load_vector(builder: ir.IRBuilder, vector: Vector, address: ir.Value) -> ir.Value:
    return builder.load(vector_pointer(builder, vector, address), align=vector.itemsize)


def store_vector(builder: ir.IRBuilder, vector: Vector, address: ir.Value, value: ir.Value) -> Any:
    return builder.store(value, vector_pointer(builder, vector, address), align=vector.itemsize)


def prefetch_line(builder: ir.IRBuilder, address: ir.Value, first_level: bool = True) -> None:
    read, locality, data = I32(0), I32(3 if first_level else 2), I32(1)
    address = builder.bitcast(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, locality, data)

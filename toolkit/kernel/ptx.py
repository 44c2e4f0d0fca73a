"""Inline PTX: `inline_ptx` for kernels, and on LLVM values, the instructions that this package needs and Numba lacks.

Numba caches a device function by argument types and not by architecture, so an instruction that older cards lack sits
behind `by_architecture`, which NVVM resolves when it emits PTX.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from toolkit.kernel.extending import I8, I16, I32, builtin

_F32 = ir.FloatType()
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
GLOBAL, SHARED = 1, 3  # NVVM's address spaces


def emit(builder: Any, text: str, results: Sequence[Any], operands: Sequence[Any], *, pure: bool = True) -> Any:
    """Emit PTX in which $0, $1, ... name the results and then the operands.

    Several results come back as a list. The compiler may move, merge or drop a `pure` instruction;
    one that touches memory or needs the whole warp is not pure.
    """
    constraints = [f"={_CONSTRAINTS[str(result)]}" for result in results]
    constraints += [_CONSTRAINTS[str(operand.type)] for operand in operands]
    if not pure:
        constraints.append("~{memory}")
    returned = ir.LiteralStructType(results) if len(results) > 1 else (*results, ir.VoidType())[0]
    signature = ir.FunctionType(returned, [operand.type for operand in operands])
    asm = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not pure)
    value = builder.call(asm, operands, attrs=("nounwind", "readnone" if pure else "convergent"))
    if len(results) > 1:
        return [builder.extract_value(value, index) for index in range(len(results))]
    return value


def inline_ptx(text: str, signature: Any, *, pure: bool = True) -> Any:
    """Wrap PTX as a function for kernels: `inline_ptx("ex2.approx.f32 $0, $1;", float32(float32))`.

    $0, $1, ... name the results and then the arguments, which are cast to the signature's types. The result is a
    scalar, a tuple or `void`. PTX that touches memory, needs the whole warp or reads a clock is not `pure`.
    """
    if not hasattr(signature, "return_type"):
        raise TypeError(f"signature: got {signature!r}, wanted one of Numba's, such as float32(float32)")
    returned, parameters = signature.return_type, tuple(signature.args)
    is_tuple = isinstance(returned, types.BaseTuple)
    results = list(returned) if is_tuple else [] if returned == types.void else [returned]
    for kind in (*results, *parameters):
        if not re.fullmatch(r"u?int(16|32|64)|float(32|64)", str(kind)):
            raise TypeError(f"signature: got {kind}, wanted float32, float64, or integers of 16, 32 or 64 bits")
    count = len(results) + len(parameters)
    if (last := max(map(int, re.findall(r"\$(\d+)", text)), default=-1)) >= count:
        raise ValueError(f"text: got ${last}, wanted only the signature's {count} results and arguments")

    def inline_ptx(*arguments):
        if len(arguments) != len(parameters):
            raise TypeError(f"got {len(arguments)} arguments, wanted the signature's {len(parameters)}")

        def generate(code, *values):
            operands = [code.cast(*each) for each in zip(values, arguments, parameters, strict=True)]
            kinds = [code.context.get_value_type(result) for result in results]
            value = emit(code.builder, text, kinds, operands, pure=pure and bool(results))
            if is_tuple:
                return code.context.make_tuple(code.builder, returned, value if len(results) > 1 else [value])
            return value if results else None

        return returned, generate

    return builtin(inline_ptx)


def by_architecture(builder: Any, from_sm_80: Callable[[], Any], before: Callable[[], Any]) -> Any:
    """Emit both forms of an operation; only the one for the target card reaches the PTX."""
    module = builder.module
    name = module.globals.get("cuda_architecture_query")
    if name is None:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        name = ir.GlobalVariable(module, text.type, "cuda_architecture_query", addrspace=GLOBAL)
        name.initializer, name.global_constant, name.linkage = text, True, "private"
    reflect = cgutils.get_or_insert_function(module, ir.FunctionType(I32, [I8.as_pointer()]), "__nvvm_reflect")
    query = builder.addrspacecast(name.gep([I32(0), I32(0)]), I8.as_pointer())
    outcomes = []
    with builder.if_else(builder.icmp_signed(">=", builder.call(reflect, [query]), I32(800))) as branches:
        for branch, generate in zip(branches, (from_sm_80, before), strict=True):
            with branch:
                outcomes.append((generate(), builder.block))
    if outcomes[0][0] is None or isinstance(outcomes[0][0].type, ir.VoidType):
        return None
    merged = builder.phi(outcomes[0][0].type)
    for value, block in outcomes:
        merged.add_incoming(value, block)
    return merged


def widen_half(builder: Any, bits: Any, is_bfloat: bool) -> Any:
    """The float32 equal to a float16 or bfloat16, given as an i16."""
    if is_bfloat:
        return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), _F32)
    return emit(builder, "cvt.f32.f16 $0, $1;", [_F32], [bits])


def _round_to_bfloat(builder: Any, value: Any) -> Any:
    """Round in integers: add just under half a unit, and one more when the kept part is odd."""
    bits = builder.bitcast(value, I32)
    odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, I32(0x7FFF)), odd), I32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, I16(0x7FFF), builder.trunc(rounded, I16))


def _narrow_before_sm_80(builder: Any, value: Any, is_bfloat: bool) -> Any:
    if is_bfloat:
        return _round_to_bfloat(builder, value)
    return emit(builder, "cvt.rn.f16.f32 $0, $1;", [I16], [value])


def narrow_half(builder: Any, value: Any, is_bfloat: bool) -> Any:
    """A float32 rounded to the nearest even float16 or bfloat16, as an i16. NaN stays NaN."""
    if not is_bfloat:
        return _narrow_before_sm_80(builder, value, is_bfloat)
    return by_architecture(
        builder,
        lambda: emit(builder, "cvt.rn.bf16.f32 $0, $1;", [I16], [value], pure=False),
        lambda: _round_to_bfloat(builder, value),
    )


def narrow_pair(builder: Any, low: Any, high: Any, is_bfloat: bool) -> Any:
    """Two float32 values, rounded as by `narrow_half`, in the low and high halves of an i32."""

    def one_at_a_time() -> Any:
        halves = [builder.zext(_narrow_before_sm_80(builder, value, is_bfloat), I32) for value in (low, high)]
        return builder.or_(halves[0], builder.shl(halves[1], I32(16)))

    # Not pure, so that the optimiser cannot lift it out of its architecture's branch.
    text = f"cvt.rn.{'bf16x2' if is_bfloat else 'f16x2'}.f32 $0, $1, $2;"
    return by_architecture(builder, lambda: emit(builder, text, [I32], [high, low], pure=False), one_at_a_time)


def load_chunk(builder: Any, global_address: Any, wanted: Any) -> list[Any]:
    """16 bytes as four words, or zeros unless `wanted`. With no branch, a run of these is in flight together."""
    zeros = "".join(f"mov.b32 ${index}, 0; " for index in range(4))
    text = f"{{ .reg .pred p; setp.ne.b32 p, $5, 0; {zeros}@p ld.global.v4.b32 {{$0, $1, $2, $3}}, [$4]; }}"
    return emit(builder, text, [I32] * 4, [global_address, builder.zext(wanted, I32)], pure=False)


def store_chunk(builder: Any, shared_address: Any, words: Sequence[Any]) -> Any:
    return emit(builder, "st.shared.v4.b32 [$0], {$1, $2, $3, $4};", [], [shared_address, *words], pure=False)


def cp_async(builder: Any, shared_address: Any, global_address: Any, wanted: Any) -> None:
    """Start copying 16 bytes to shared memory; write zeros and read nothing unless `wanted`.

    Before sm_80 there is no cp.async, and the copy is an ordinary load and store.
    """

    def in_background() -> Any:
        operands = [shared_address, global_address, builder.select(wanted, I32(16), I32(0))]
        return emit(builder, "cp.async.cg.shared.global [$0], [$1], 16, $2;", [], operands, pure=False)

    def at_once() -> Any:
        return store_chunk(builder, shared_address, load_chunk(builder, global_address, wanted))

    by_architecture(builder, in_background, at_once)


def from_sm_80(builder: Any, text: str) -> None:
    """An instruction that older cards can do without."""
    by_architecture(builder, lambda: emit(builder, text, [], [], pure=False), lambda: None)


def ldmatrix(builder: Any, address: Any, transpose: bool) -> list[Any]:
    """Lanes 8i to 8i + 7 give the shared addresses of the rows of 8x8 matrix i, of 16-bit elements.

    Result i holds, from matrix i or its transpose, row lane // 4 at columns 2 * (lane % 4) and the next.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transpose}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    return emit(builder, text, [I32] * 4, [address], pure=False)


def _mma(builder: Any, shape: str, name: str, a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> list[Any]:
    numbers = itertools.count()
    lists = ", ".join("{" + ", ".join(f"${next(numbers)}" for _ in group) + "}" for group in (c, a, b, c))
    text = f"mma.sync.aligned.{shape}.row.col.f32.{name}.{name}.f32 {lists};"
    return emit(builder, text, [_F32] * 4, [*a, *b, *c], pure=False)


def _float16_mma(module: Any) -> Any:
    """sm_75's instruction is half as deep, and takes the first or the second half of the same registers.

    This is a function, inlined later, so that a kernel holds the two forms once and not at each of its products.
    """
    if (function := module.globals.get("mma_float16")) is None:
        sums = ir.LiteralStructType([_F32] * 4)
        function = ir.Function(module, ir.FunctionType(sums, [I32] * 6 + [_F32] * 4), "mma_float16")
        function.linkage = "internal"
        for attribute in ("alwaysinline", "convergent", "nounwind"):
            function.attributes.add(attribute)
        builder = ir.IRBuilder(function.append_basic_block())
        a, b, c = function.args[:4], function.args[4:6], function.args[6:]

        def whole() -> Any:
            return cgutils.pack_struct(builder, _mma(builder, "m16n8k16", "f16", a, b, c))

        def in_halves() -> Any:
            first = _mma(builder, "m16n8k8", "f16", a[:2], b[:1], c)
            return cgutils.pack_struct(builder, _mma(builder, "m16n8k8", "f16", a[2:], b[1:], first))

        builder.ret(by_architecture(builder, whole, in_halves))
    return function


def mma(builder: Any, a: Sequence[Any], b: Sequence[Any], c: Sequence[Any], is_bfloat: bool) -> list[Any]:
    """One warp's a[16, 16] @ b[16, 8] + c[16, 8] on the tensor cores; for bfloat16, from sm_80.

    `a` is four registers of two elements, `b` two, and `c` and the result four float32 values.
    """
    if is_bfloat:
        return _mma(builder, "m16n8k16", "bf16", a, b, c)
    sums = builder.call(_float16_mma(builder.module), [*a, *b, *c])
    return [builder.extract_value(sums, index) for index in range(4)]


def round_to_tf32(builder: Any, value: Any) -> Any:
    """The bits of a float32, rounded to 10 bits of mantissa. Left to itself, mma would cut the rest off."""
    return emit(builder, "cvt.rna.tf32.f32 $0, $1;", [I32], [builder.bitcast(value, _F32)])


def mma_tf32(builder: Any, a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> list[Any]:
    """One warp's a[16, 8] @ b[8, 8] + c[16, 8], from sm_80. A register of `a` or `b` holds one element."""
    return _mma(builder, "m16n8k8", "tf32", a, b, c)

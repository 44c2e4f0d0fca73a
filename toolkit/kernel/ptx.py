"""The GPU instructions that Numba has no name for. All inline PTX lives here.

The first half works on llvmlite values, for use inside other intrinsics. The second half is called
from kernels. Numba caches a device function by argument types and not by architecture, so an
instruction that older cards lack sits behind `_by_architecture`, which NVVM resolves when it emits PTX.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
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

    Arguments are cast to the signature's types. The result is a scalar, a tuple or `types.void`.
    """
    returned = signature.return_type
    is_tuple = isinstance(returned, types.BaseTuple)
    results = list(returned) if is_tuple else [] if returned == types.void else [returned]

    @intrinsic
    def call(typing_context, *arguments):
        if len(arguments) != len(signature.args):
            return None

        def generate(context, builder, _, packed):
            given = zip(cgutils.unpack_tuple(builder, packed[0]), arguments, signature.args, strict=True)
            operands = [context.cast(builder, *argument) for argument in given]
            value = emit(builder, text, [context.get_value_type(r) for r in results], operands, pure=pure)
            if is_tuple:
                return context.make_tuple(builder, returned, value)
            return value if results else context.get_dummy_value()

        return returned(types.StarArgTuple.from_types(arguments)), generate

    return call


def _by_architecture(builder: Any, from_sm_80: Callable[[], Any], before: Callable[[], Any]) -> Any:
    """Emit both forms of an operation; only the one for the target card reaches the PTX."""
    module = builder.module
    name = module.globals.get("cuda_architecture_query")
    if name is None:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        name = ir.GlobalVariable(module, text.type, "cuda_architecture_query", addrspace=GLOBAL)
        name.initializer, name.global_constant, name.linkage = text, True, "private"
    reflect = cgutils.get_or_insert_function(module, ir.FunctionType(_I32, [_I8.as_pointer()]), "__nvvm_reflect")
    query = builder.addrspacecast(name.gep([_I32(0), _I32(0)]), _I8.as_pointer())
    outcomes = []
    with builder.if_else(builder.icmp_signed(">=", builder.call(reflect, [query]), _I32(800))) as branches:
        for branch, generate in zip(branches, (from_sm_80, before), strict=True):
            with branch:
                outcomes.append((generate(), builder.block))
    if isinstance(outcomes[0][0].type, ir.VoidType):
        return None
    merged = builder.phi(outcomes[0][0].type)
    for value, block in outcomes:
        merged.add_incoming(value, block)
    return merged


def widen_half(builder: Any, bits: Any, is_bfloat: bool) -> Any:
    """The float32 equal to a float16 or bfloat16, given as an i16."""
    if is_bfloat:
        return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)
    return emit(builder, "cvt.f32.f16 $0, $1;", [_F32], [bits])


def _round_to_bfloat(builder: Any, value: Any) -> Any:
    """Round in integers: add just under half a unit, and one more when the kept part is odd."""
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, _I16(0x7FFF), builder.trunc(rounded, _I16))


def _narrow_before_sm_80(builder: Any, value: Any, is_bfloat: bool) -> Any:
    if is_bfloat:
        return _round_to_bfloat(builder, value)
    return emit(builder, "cvt.rn.f16.f32 $0, $1;", [_I16], [value])


def narrow_half(builder: Any, value: Any, is_bfloat: bool) -> Any:
    """A float32 rounded to the nearest even float16 or bfloat16, as an i16. NaN stays NaN."""
    if not is_bfloat:
        return _narrow_before_sm_80(builder, value, is_bfloat)
    return _by_architecture(
        builder,
        lambda: emit(builder, "cvt.rn.bf16.f32 $0, $1;", [_I16], [value], pure=False),
        lambda: _round_to_bfloat(builder, value),
    )


def narrow_pair(builder: Any, low: Any, high: Any, is_bfloat: bool) -> Any:
    """Two float32 values, rounded as by `narrow_half`, in the low and high halves of an i32."""

    def one_at_a_time() -> Any:
        halves = [builder.zext(_narrow_before_sm_80(builder, value, is_bfloat), _I32) for value in (low, high)]
        return builder.or_(halves[0], builder.shl(halves[1], _I32(16)))

    # Not pure, so that the optimiser cannot lift it out of its architecture's branch.
    text = f"cvt.rn.{'bf16x2' if is_bfloat else 'f16x2'}.f32 $0, $1, $2;"
    return _by_architecture(builder, lambda: emit(builder, text, [_I32], [high, low], pure=False), one_at_a_time)


exp2 = inline_ptx("ex2.approx.ftz.f32 $0, $1;", types.float32(types.float32))


@intrinsic
def mul_rn(typing_context, left, right):
    """left * right, rounded on its own: never fused with a later addition."""

    def generate(context, builder, signature, arguments):
        return emit(builder, f"mul.rn.f{left.bitwidth} $0, $1, $2;", [arguments[0].type], arguments)

    return left(left, left), generate


@intrinsic
def copy_async(typing_context, shared_address, global_address, wanted):
    """Start copying 16 bytes to shared memory; write zeros and read nothing unless `wanted`.

    Before sm_80 there is no cp.async, and the copy is an ordinary load and store.
    """

    def generate(context, builder, signature, arguments):
        target, source, wanted = arguments

        def in_background():
            operands = [target, source, builder.select(wanted, _I32(16), _I32(0))]
            return emit(builder, "cp.async.cg.shared.global [$0], [$1], 16, $2;", [], operands, pure=False)

        def at_once():
            chunk = ir.VectorType(_I32, 4)
            value = cgutils.alloca_once_value(builder, chunk(None))
            with builder.if_then(wanted):
                builder.store(builder.load(builder.inttoptr(source, chunk.as_pointer(GLOBAL)), align=16), value)
            return builder.store(builder.load(value), builder.inttoptr(target, chunk.as_pointer(SHARED)), align=16)

        _by_architecture(builder, in_background, at_once)
        return context.get_dummy_value()

    return types.void(types.uint32, types.int64, types.boolean), generate


def _from_sm_80(text: str) -> Callable[..., Any]:
    """The code generator for an instruction that older cards can do without."""

    def generate(context, builder, signature, arguments):
        _by_architecture(
            builder,
            lambda: emit(builder, text, [], [], pure=False),
            lambda: None,
        )
        return context.get_dummy_value()

    return generate


@intrinsic
def commit_copies(typing_context):
    """Close the group of copies that this thread has started since its last commit."""
    return types.void(), _from_sm_80("cp.async.commit_group;")


@intrinsic
def wait_for_copies(typing_context, pending):
    """Wait until at most `pending` (a constant) of this thread's newest groups are unfinished."""
    if not isinstance(pending, types.IntegerLiteral):
        return None
    return types.void(pending), _from_sm_80(f"cp.async.wait_group {pending.literal_value};")


# Lanes 8i to 8i + 7 give the shared addresses of the rows of 8x8 matrix i, of 16-bit elements. Result i
# holds, from matrix i or its transpose, row lane // 4 at columns 2 * (lane % 4) and the next.
load_matrices, load_matrices_transposed = (
    inline_ptx(
        f"ldmatrix.sync.aligned.m8n8.x4{transpose}.shared.b16 {{$0, $1, $2, $3}}, [$4];",
        types.UniTuple(types.uint32, 4)(types.uint32),
        pure=False,
    )
    for transpose in ("", ".trans")
)


@intrinsic
def mma(typing_context, dtype, a, b, c):
    """One warp's a[16, 16] @ b[16, 8] + c[16, 8] on the tensor cores (sm_80 and up).

    `a` is four registers of two elements, `b` two, and `c` and the result four float32 values.
    `dtype` is float16, or uint16 for bfloat16.
    """
    name = "bf16" if dtype.dtype == types.uint16 else "f16"
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    def generate(context, builder, signature, arguments):
        operands = [value for group in arguments[1:] for value in cgutils.unpack_tuple(builder, group)]
        return context.make_tuple(builder, c, emit(builder, text, [_F32] * 4, operands, pure=False))

    return c(dtype, a, b, c), generate

"""Hopper's product: a warpgroup starts it, and the tensor cores read shared memory while the threads go on.

Of the 64 rows, warp w has 16 from row 16 * w on, as an ordinary fragment.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types

from toolkit.kernel import ptx
from toolkit.kernel.extending import Code, builtin, constant
from toolkit.kernel.fragments import MMA, PATCH, Fragment
from toolkit.kernel.sm90.tiles import SWIZZLE_BYTES, SwizzledTileType, check_fragment, rounded_square

ROWS = 4 * MMA
MAX_COLUMNS = 256

# A *descriptor* tells wgmma where an operand is, in units of 16 bytes. Its low word has the address and, from bit 16,
# the distance between panels, where the operand's rows or columns run across them. Its high word has the distance
# from eight lines to the next eight and, from bit 30, the swizzle: 1 is 128 bytes.
UNIT = 16
ADDRESS_MASK = 0x3FFFF
HIGH_WORD = 1 << 30 | SWIZZLE_BYTES // UNIT


def _low_word(code: Code, tile: SwizzledTileType, address: Any, is_k_major: bool) -> Any:
    return ((code.int(address).i32 & ADDRESS_MASK) >> 4 | (1 if is_k_major else tile.panel_bytes // UNIT) << 16).value


def _registers(acc: Fragment) -> list[tuple[int, int]]:
    """The fragment's elements in the instruction's order: patch by patch, going down first."""
    return [(i, first + j) for first in range(0, acc.shape[1], 2) for i in (0, 1) for j in (0, 1)]


def _update(code: Code, text: str, acc: Fragment, value: Any, operands: Sequence[Any], is_read: bool) -> None:
    """PTX whose first operands are the fragment's registers, which it changes in place."""
    places, held = _registers(acc), acc.read(code, value)
    inputs = [*operands, *(held[at] for at in places if is_read)]
    constraints = ["=f"] * len(places) + ["r"] * len(operands) + [str(at) for at in range(len(places) * is_read)]
    signature = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * len(places)), [each.type for each in inputs])
    asm = ir.InlineAsm(signature, text, ",".join([*constraints, "~{memory}"]), side_effect=True)
    results = code.builder.call(asm, inputs, attrs=("nounwind", "convergent"))
    acc.write(code, value, {at: code.builder.extract_value(results, index) for index, at in enumerate(places)})


def _check_product(acc: Any, a: Any, b: Any) -> None:
    check_fragment("acc", acc)
    if isinstance(a, Fragment):
        check_fragment("a", a)
    if not isinstance(a, Fragment | SwizzledTileType) or not isinstance(b, SwizzledTileType):
        raise TypeError(f"got {a} @ {b}, wanted a SwizzledTile or a fragment, and a SwizzledTile")
    if isinstance(a, SwizzledTileType) and (a.rows, a.dtype) != (ROWS, b.dtype):
        raise TypeError(f"got {a} @ {b}, wanted one dtype, and the warpgroup's {ROWS} rows of a")
    if (a.columns, b.columns) != (b.rows, acc.columns):
        raise TypeError(f"got {acc} += {a} @ {b}, wanted shapes [m, n] += [m, k] @ [k, n]")
    if b.rows % MMA or b.columns % PATCH or b.columns > MAX_COLUMNS:
        raise TypeError(f"got {b}, wanted a multiple of {MMA} rows, and of {PATCH} columns up to {MAX_COLUMNS}")


@builtin
def wgmma(acc, a, b, accumulate=True):
    """The warpgroup starts acc += a @ b, or acc = a @ b. Leave `acc` and both tiles alone until `wgmma_wait`.

    `a` is a tile of 64 rows, or each warp's fragment, which is rounded to b's dtype. Either tile may be transposed.
    """
    _check_product(acc, a, b)
    if not isinstance(accumulate, types.BooleanLiteral):
        raise TypeError(f"accumulate: got a run-time {accumulate}, wanted True or False")
    adds, is_bfloat, count = accumulate.literal_value, b.dtype == types.uint16, acc.columns // 2
    name = f"wgmma.mma_async.sync.aligned.m{ROWS}n{acc.columns}k{MMA}.f32" + (".bf16" if is_bfloat else ".f16") * 2
    sums = ", ".join(f"${index}" for index in range(count))

    def descriptor(register: str, operand: int, offset: int) -> str:
        return f"add.u32 low, ${count + operand}, {offset // UNIT}; mov.b64 {register}, {{low, {HIGH_WORD}}};"

    def emit(code, value, left, right, _):
        # The instruction's own "transposed" means that neighbours in memory are not neighbours in depth.
        operands = [_low_word(code, b, right, is_k_major=b.is_transposed)]
        if isinstance(a, SwizzledTileType):
            operands.append(_low_word(code, a, left, is_k_major=not a.is_transposed))
        lines = ["{ .reg .b32 low; .reg .b64 a, b; .reg .pred adds;", "wgmma.fence.sync.aligned;"]
        for depth in range(0, b.rows, MMA):
            lines += [descriptor("b", 0, b.offset(depth, 0)), f"setp.ne.u32 adds, {int(adds or depth > 0)}, 0;"]
            if isinstance(a, Fragment):
                square = ", ".join(f"${count + len(operands) + index}" for index in range(4))
                operands += rounded_square(code, a, left, depth, is_bfloat)
                lines.append(f"{name} {{{sums}}}, {{{square}}}, b, adds, 1, 1, {int(not b.is_transposed)};")
            else:
                lines.append(descriptor("a", 1, a.offset(0, depth)))
                lines.append(
                    f"{name} {{{sums}}}, a, b, adds, 1, 1, {int(a.is_transposed)}, {int(not b.is_transposed)};"
                )
        _update(code, "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"]), acc, value, operands, adds)

    return types.none, emit


@builtin
def wgmma_wait(pending, *finished):
    """Wait until at most `pending` (a constant) of the warpgroup's newest products are unfinished.

    Name the fragments that are then used: the compiler knows no other link between them and the wait.
    """
    if (count := constant("pending", pending)) < 0:
        raise TypeError(f"pending: got {count}, wanted at least 0")
    for kind in finished:
        check_fragment("finished", kind)

    def emit(code, _, *values):
        ptx.emit(code.builder, f"wgmma.wait_group.sync.aligned {count};", [], [], pure=False)
        for kind, value in zip(finished, values, strict=True):
            _update(code, "", kind, value, [], is_read=True)

    return types.none, emit

"""The arithmetic of one warp's share of a wgmma, as LLVM vector code: 16 rows of D += A B.

The runtime has gathered the operands' core matrices, so this knows nothing of descriptors. Sums stay in their
registers' layout: lane 4g + t of a tile's four registers has rows g and g + 8, at columns 2t and 2t + 1.
"""

import functools

from toolkit.emulator import native
from toolkit.emulator.hopper.layout import A_CORES, B_CORES, CORE_BYTES, WORK_SPACE
from toolkit.emulator.instructions.rounding import from_storage, to_storage
from toolkit.emulator.instructions.vectors import Code, Value, deinterleave, interleave
from toolkit.emulator.layout import LANES, SLOT_BYTES

B_SPACE = WORK_SPACE + 32 * SLOT_BYTES


@functools.cache
def product_handler(type: str, sum_type: str, a_transposed: int, b_transposed: int, negates: bool) -> int:
    """The address of `void handler(sums, tiles, staging)`."""
    code, core_depth = Code(), 4 if type == "tf32" else 8

    def core_matrix(start: str, index: int) -> Value:
        bits = code.load(code.pointer(start, index * CORE_BYTES), "u32")
        return (bits & ~0x1FFF).view("f32") if type == "tf32" else from_storage(bits, type)

    def position(row: int, k: int, is_transposed: int) -> int:
        return 8 * k + row if is_transposed else core_depth * row + k

    def a_column(k: int, half: int) -> str:
        return code.pointer("%staging", WORK_SPACE + (2 * k + half) * SLOT_BYTES)

    for index in range(4):  # down the rows first, as A's registers go
        core = core_matrix(code.pointer("%staging", A_CORES), index)
        core = -core if negates else core
        for k in range(core_depth):
            column = core.pick(position(lane // 4, k, a_transposed) for lane in range(LANES))
            code.store(a_column(index // 2 * core_depth + k, index % 2), column)

    count = 2 if sum_type == "f16" else 4
    code.lines += ["br label %tile", "tile:", "%index = phi i32 [0, %entry], [%following, %tile]"]
    b_cores = code.assign(f"getelementptr [{2 * CORE_BYTES} x i8], ptr {code.pointer('%staging', B_CORES)}, i32 %index")
    for index in range(2):
        order = (position(2 * t + odd, k, b_transposed) for k in range(core_depth) for odd in (0, 1) for t in range(4))
        code.store(code.pointer("%staging", B_SPACE + index * core_depth * 32), core_matrix(b_cores, index).pick(order))
    first = code.assign(f"getelementptr [{count * SLOT_BYTES} x i8], ptr %sums, i32 %index")
    registers = [code.pointer(first, index * SLOT_BYTES) for index in range(count)]
    if sum_type == "f16":
        sums = [each for at in registers for each in deinterleave(from_storage(code.load(at, "u32"), "f16"), 2)]
    else:
        sums = [code.load(at, "f32") for at in registers]
    for k in range(2 * core_depth):
        # Volatile, so that each is one broadcast from memory, and A's columns are not spilled.
        a = [code.load(a_column(k, half), "f32", volatile=True) for half in (0, 1)]
        b = [code.load(code.pointer("%staging", B_SPACE + 32 * k + 16 * odd), "f32", 4, True) for odd in (0, 1)]
        b = [each.pick(lane % 4 for lane in range(LANES)) for each in b]
        sums = [a[index // 2].call("fmuladd", b[index % 2], total) for index, total in enumerate(sums)]
    if sum_type == "f16":
        sums = [to_storage(interleave(pair), "f16") for pair in (sums[:2], sums[2:])]
    for at, total in zip(registers, sums, strict=True):
        code.store(at, total)
    code.lines += [
        "%following = add i32 %index, 1",
        "%is_last = icmp eq i32 %following, %tiles",
        "br i1 %is_last, label %done, label %tile",
        "done:",
    ]
    header = "define void @HANDLER(ptr %sums, i32 %tiles, ptr %staging) nounwind {"
    return native.load_handler("\n".join([*code.declarations, header, "entry:", *code.lines, "ret void", "}"]))

"""Counted loops that tell the compiler whether to unroll them, like CUDA C's `#pragma unroll`.

A local array stays in registers only if every loop that indexes it is unrolled, and left to itself NVVM stops
unrolling at a size that varies between releases::

    for row in unrolled(4):  # the count must be a constant once device functions are inlined
        totals[row] += values[row]
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import lower
from numba.cuda.extending import intrinsic, models, register_model


class _Counter(types.SimpleIteratorType):
    def __init__(self, hint: str) -> None:
        self.hint = hint
        super().__init__(f"Counter({hint})", types.int64)


@register_model(_Counter)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, counter: _Counter) -> None:
        super().__init__(manager, counter, [("index", types.EphemeralPointer(types.int32)), ("stop", types.int32)])


def _hint_at_loop_end(builder: Any, hint: str) -> None:
    """LLVM reads a hint from the jumps back to a loop's start. Numba has yet to emit them, so watch for them."""
    module, start = builder.module, builder.block
    option = module.add_metadata([hint])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, option)

    def watched(emit_jump):
        def jump(*operands):
            instruction = emit_jump(*operands)
            if any(operand is start for operand in operands):
                instruction.set_metadata("llvm.loop", loop)
            return instruction

        return jump

    builder.branch, builder.cbranch = watched(builder.branch), watched(builder.cbranch)


@lower("iternext", _Counter)
@iternext_impl(RefType.UNTRACKED)
def _advance(context, builder, signature, args, result):
    _hint_at_loop_end(builder, signature.args[0].hint)
    counter = cgutils.create_struct_proxy(signature.args[0])(context, builder, args[0])
    index = builder.load(counter.index)
    result.set_valid(builder.icmp_signed("<", index, counter.stop))
    result.yield_(builder.zext(index, ir.IntType(64)))
    builder.store(builder.add(index, index.type(1), flags=["nsw", "nuw"]), counter.index)


def _counted_loop(hint: str) -> Any:
    kind = _Counter(hint)

    @intrinsic
    def loop(typing_context, count):
        def generate(context, builder, signature, args):
            counter = cgutils.create_struct_proxy(kind)(context, builder)
            counter.index = cgutils.alloca_once_value(builder, args[0].type(0))
            counter.stop = args[0]
            return counter._getvalue()

        return kind(types.int32), generate

    return loop


unrolled = _counted_loop("llvm.loop.unroll.full")
"""`range(count)`, written out in full."""
rolled = _counted_loop("llvm.loop.unroll.disable")
"""`range(count)`, kept as a loop. The count is below 2^31."""

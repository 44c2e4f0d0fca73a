"""Counted loops that tell the compiler whether to unroll them, like CUDA C's `#pragma unroll`.

A local array stays in registers only if every loop that indexes it is unrolled, and left to itself NVVM stops
unrolling at a size that varies between releases::

    for row in unrolled(4):  # the count must be a constant once device functions are inlined
        acc[row] += values[row]
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import lower
from numba.cuda.extending import models, register_model

from toolkit.kernel.extending import I32, Code, Definition, builtin, check_integers, loop_hint


class _Counter(types.SimpleIteratorType):
    def __init__(self, hint: str) -> None:
        self.hint = hint
        super().__init__(f"Counter({hint})", types.int64)


@register_model(_Counter)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, counter: _Counter) -> None:
        members = [("index", types.EphemeralPointer(types.int32)), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, counter, members)


def _hint_at_loop_end(builder: Any, hint: str) -> None:
    """LLVM reads a hint from the jumps back to a loop's start. Numba has yet to emit them, so watch for them."""
    start, loop = builder.block, loop_hint(builder.module, hint)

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
    builder.store(builder.add(index, counter.step, flags=["nsw", "nuw"]), counter.index)


ROLLED, _UNROLLED = _Counter("llvm.loop.unroll.disable"), _Counter("llvm.loop.unroll.full")


def counter(code: Code, kind: _Counter, start: Any, stop: Any, step: Any) -> Any:
    """`range(start, stop, step)`, of 32-bit LLVM values."""
    fields = cgutils.create_struct_proxy(kind)(code.context, code.builder)
    fields.index, fields.stop, fields.step = cgutils.alloca_once_value(code.builder, start), stop, step
    return fields._getvalue()


def _counted(kind: _Counter, count: Any) -> Definition:
    check_integers(count=count)
    return kind, lambda code, stop: counter(code, kind, I32(0), code.cast(stop, count, types.int32), I32(1))


@builtin
def unrolled(count):
    """`range(count)`, written out in full."""
    return _counted(_UNROLLED, count)


@builtin
def rolled(count):
    """`range(count)`, kept as a loop. The count is below 2^31."""
    return _counted(ROLLED, count)

"""A ring of stages between a thread that loads by TMA and the warps that compute.

Each stage has two *mbarriers*. `full` completes a phase when the stage's bytes have arrived, and `empty` when every
consumer warp has released it. Step n uses stage n % stages for the (n // stages)-th time, and a wait names that
number's parity. So both sides count steps from 0 over the block's whole life, and neither may skip one.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, ClassVar

from numba import cuda
from numba.cuda import types
from numba.cuda.extending import models, register_model

from toolkit.jit.limits import MAX_THREADS, round_up
from toolkit.kernel import ptx
from toolkit.kernel.extending import I64, Code, Definition, Int, KernelType, check_integers, extend, known
from toolkit.kernel.indices import WARP_SIZE
from toolkit.kernel.sm90.tiles import SWIZZLE_BYTES
from toolkit.kernel.tiles import Ring, SharedTile

MBARRIER_BYTES = 8


@dataclasses.dataclass(frozen=True, init=False)
class Pipeline(Ring):
    """For a `SharedStorage`: `stages` copies of these tiles, and their mbarriers. `consumers` counts warps."""

    consumers: int
    _alignment: ClassVar[int] = SWIZZLE_BYTES

    def __init__(self, stages: int, *tiles: SharedTile, consumers: int) -> None:
        for name, count, most in ("stages", stages, 64), ("consumers", consumers, MAX_THREADS // WARP_SIZE):
            if type(count) is not int or not 1 <= count <= most:
                raise ValueError(f"{name}: got {count!r}, wanted an integer from 1 to {most}")
        if not tiles or not all(isinstance(tile, SharedTile) for tile in tiles):
            raise TypeError(f"tiles: got {tiles}, wanted one or more of SwizzledTile or SharedTile")
        vars(self).update(stages=stages, tiles=tiles, consumers=consumers)

    @property
    def _stage_bytes(self) -> int:
        return sum(round_up(tile.nbytes, SWIZZLE_BYTES) for tile in self.tiles)

    @property
    def nbytes(self) -> int:
        return self.stages * (self._stage_bytes + 2 * MBARRIER_BYTES)

    def _type(self) -> Any:
        return PipelineType(self)


class BarrierType(KernelType):
    """The `full` mbarrier of a stage, which its loads name. Its value is the address."""

    def __init__(self) -> None:
        super().__init__("mbarrier")


def _emit(code: Code, text: str, *operands: Int) -> None:
    ptx.emit(code.builder, text, [], [each.value for each in operands], pure=False)


def _wait(code: Code, barrier: Int, parity: Int) -> None:
    text = "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT; }"
    _emit(code, text, barrier, parity)


class PipelineType(KernelType):
    """Its value is the address of its first stage."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        tiles = ", ".join(str(tile._type()) for tile in pipeline.tiles)
        super().__init__(f"Pipeline({pipeline.stages} of {tiles}, for {pipeline.consumers} warps)")

    def _barriers(self, code: Code, start: Any, stage: Int | int) -> tuple[Int, Int]:
        """`full` and `empty`."""
        pipeline = self.pipeline
        full = code.int(start).i32 + pipeline.stages * pipeline._stage_bytes + stage * (2 * MBARRIER_BYTES)
        return full, full + MBARRIER_BYTES

    def _locate(self, code: Code, start: Any, step: Any, kind: Any) -> tuple[Int, Int, Int]:
        """A step's `full` and `empty`, and the number of times that its stage was used before."""
        number, stages = code.index(step, kind).i32, self.pipeline.stages
        return *self._barriers(code, start, number % stages), number // stages

    def get_stages(self) -> Definition:
        return known(self.pipeline.stages)

    def call_init(self):
        """Every thread of the block calls it once, before any other use. It ends in a `syncthreads`."""

        def emit(code, start):
            with code.when(code.special("tid.x").equals(0)):
                for stage in range(self.pipeline.stages):
                    full, empty = self._barriers(code, start, stage)
                    _emit(code, "mbarrier.init.shared::cta.b64 [$0], 1;", full)
                    _emit(code, f"mbarrier.init.shared::cta.b64 [$0], {self.pipeline.consumers};", empty)
                _emit(code, "fence.proxy.async.shared::cta;")
            code.call(cuda.syncthreads)

        return types.none, emit

    def call_acquire(self, step):
        """One producer thread waits until the step's stage is free, and gets the barrier for loading all its tiles."""
        check_integers(step=step)

        def emit(code, start, at):
            full, empty, uses = self._locate(code, start, at, step)
            _wait(code, empty, (uses + 1) & 1)  # on a new mbarrier, the phase before the first counts as complete
            expected = sum(tile.nbytes for tile in self.pipeline.tiles)
            _emit(code, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {expected};", full)
            return full.i64

        return BarrierType(), emit

    def call_wait(self, step):
        """A consumer waits until the step's tiles have arrived."""
        check_integers(step=step)

        def emit(code, start, at):
            full, _, uses = self._locate(code, start, at, step)
            _wait(code, full, uses & 1)

        return types.none, emit

    def call_release(self, step):
        """A whole consumer warp gives the stage back, once every `wgmma` that reads it has been waited for."""
        check_integers(step=step)

        def emit(code, start, at):
            arrive = "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
            _emit(code, f"bar.warp.sync -1; {arrive}", self._locate(code, start, at, step)[1])

        return types.none, emit


def _stage(kind: PipelineType, step: Any) -> Definition:
    """`pipeline[step]`: the tiles of the stage whose turn it is."""
    pipeline = kind.pipeline
    result = types.BaseTuple.from_types([tile._type() for tile in pipeline.tiles])

    def emit(code, start, at):
        stage = (code.index(at, step).i32 % pipeline.stages).i64
        address, addresses = code.int(start) + stage * pipeline._stage_bytes, []
        for tile in pipeline.tiles:
            addresses.append(address.value)
            address += round_up(tile.nbytes, SWIZZLE_BYTES)
        return code.context.make_tuple(code.builder, result, addresses)

    return result, emit


@register_model(PipelineType)
@register_model(BarrierType)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, I64)


extend(operator.getitem, _stage, (PipelineType, types.Integer))

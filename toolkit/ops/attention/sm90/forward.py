"""Attention's forward kernel on Hopper. Queries are resident, and keys and values stream."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numpy import float32, int32, uint64

from toolkit.kernel import SharedStorage, device_function, divmod32, fragment, rolled, sm90, warp_index
from toolkit.ops.attention.cuda_forward import finish_rows, online_softmax
from toolkit.ops.attention.cuda_scores import Corner, make_scores, may_hide, shifted
from toolkit.ops.attention.sm90.parts import (
    BLOCK_THREADS,
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    PRODUCER_REGISTERS,
    ROWS,
    WARP_ROWS,
    group_rows,
    key_steps,
    locate,
    own_jobs,
    warp_row,
    write_rows,
    zero_non_finite,
)

STEP = 128
STAGES = {64: 4, 128: 2}
ALL_KEPT = ~uint64(0)


@functools.cache
def forward_kernel(dtype: np.dtype, size: int) -> tuple[Any, SharedStorage]:
    def pipeline(stages: int, rows: int) -> Any:
        return sm90.Pipeline(stages, sm90.SwizzledTile(rows, size, dtype), consumers=CONSUMER_WARPS)

    # Keys are finished with before their values, so they have a pipeline of their own.
    smem = SharedStorage(
        queries=pipeline(2, ROWS), keys=pipeline(STAGES[size], STEP), values=pipeline(STAGES[size], STEP)
    )

    @device_function
    def produce(q, k, v, limits, problem, schedule):
        step = int32(0)
        for turn in rolled(own_jobs(schedule)):
            job = locate(schedule, turn)
            kv_head = divmod32(job.head, problem.group)[0]
            first_key, steps = key_steps(problem, limits, job, STEP)
            sm90.tma_load(smem.queries[turn][0], q, (job.batch, job.first_row, job.head, 0), smem.queries.acquire(turn))
            for index in rolled(steps):
                key = first_key + index * STEP
                sm90.tma_load(
                    smem.keys[step][0], k, (job.batch, key, problem.key_slot + kv_head, 0), smem.keys.acquire(step)
                )
                barrier = smem.values.acquire(step)
                sm90.tma_load(smem.values[step][0], v, (job.batch, key, problem.value_slot + kv_head, 0), barrier)
                step = int32(step + 1)

    @device_function
    def consume(out, stats, limits, problem, schedule, group):
        step = int32(0)
        row_max, row_sum = cuda.local.array(2, float32), cuda.local.array(2, float32)
        for turn in rolled(own_jobs(schedule)):
            job = locate(schedule, turn)
            first_key, steps = key_steps(problem, limits, job, STEP)
            (queries,) = smem.queries[turn]
            acc = fragment(WARP_ROWS, size, stats)
            row_max[0], row_max[1], row_sum[0], row_sum[1] = -math.inf, -math.inf, 0, 0
            smem.queries.wait(turn)
            for index in rolled(steps):
                corner = Corner(job.batch, job.head, job.first_row + warp_row(group), first_key + index * STEP)
                (keys,), (values,), scores = smem.keys[step], smem.values[step], fragment(WARP_ROWS, STEP, stats)
                smem.keys.wait(step)
                if may_hide(None, problem, limits, job.first_row, ROWS, corner.key, STEP):
                    smem.values.wait(step)
                    zero_non_finite(values, keys)
                sm90.wgmma(scores, group_rows(queries, group), keys.T, accumulate=False)
                sm90.wgmma_wait(0, scores)
                smem.keys.release(step)

                make_scores(scores, None, problem, limits, corner, False)
                online_softmax(scores, ALL_KEPT, row_max, row_sum, acc)

                smem.values.wait(step)
                sm90.wgmma(acc, scores, values)
                sm90.wgmma_wait(0, acc)
                smem.values.release(step)
                step = int32(step + 1)
            finish_rows(acc, row_max, row_sum, stats, problem, job.batch, job.head, job.first_row + warp_row(group))
            write_rows(out, job.batch, job.first_row, job.head, queries, acc, group)
            smem.queries.release(turn)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 1))
    def attention_forward_sm90(q, k, v, out, stats, limits, given, schedule):
        """out = softmax(q @ k.T * scale) @ v. The first four are tensor maps of [batch, length, slots, size]."""
        smem.queries.init()
        smem.keys.init()
        smem.values.init()
        group = sm90.warpgroup_index()
        if group == 0:
            sm90.setmaxnreg_dec(PRODUCER_REGISTERS)
            if warp_index() == 0 and sm90.elect_one():
                produce(q, k, v, limits, shifted(given, limits), schedule)
        else:
            sm90.setmaxnreg_inc(CONSUMER_REGISTERS)
            consume(out, stats, limits, shifted(given, limits), schedule, group)

    return attention_forward_sm90, smem

"""Attention's backward kernels on Hopper. As in the portable ones, one block makes each row, so the bits repeat."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy import float32, int32

from toolkit.kernel import (
    SharedStorage,
    SharedTile,
    device_function,
    divmod32,
    fast_exp,
    fragment,
    load,
    load_vector,
    rolled,
    sm90,
    unrolled,
    warp_index,
)
from toolkit.ops.attention.cuda_backward import TERMS
from toolkit.ops.attention.cuda_scores import Corner, make_scores, may_hide, query_range, shifted
from toolkit.ops.attention.sm90.parts import (
    BLOCK_THREADS,
    BOTH_GROUPS,
    CONSUMER_REGISTERS,
    CONSUMER_THREADS,
    CONSUMER_WARPS,
    GROUP_ROWS,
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

STEP, STAGES = 64, 4
RESIDENT_STAGES = {64: 2, 128: 1}
"""By head size. A second lets the next job's rows arrive during this one, where there is room."""


def _storage(dtype: np.dtype, size: int, has_resident_terms: bool) -> SharedStorage:
    """Each side has two tiles, and the queries' side also their terms."""

    def pipeline(stages: int, rows: int, has_terms: bool) -> Any:
        tile, terms = sm90.SwizzledTile(rows, size, dtype), SharedTile(rows, TERMS, float32)
        return sm90.Pipeline(stages, tile, tile, *[terms] * has_terms, consumers=CONSUMER_WARPS)

    resident = pipeline(RESIDENT_STAGES[size], ROWS, has_resident_terms)
    return SharedStorage(resident=resident, streamed=pipeline(STAGES, STEP, not has_resident_terms))


@device_function
def load_queries(pipeline, step, q, out_grad, terms, batch, head, first):
    """A box holds the terms of 64 queries."""
    (queries, out_grads, terms_tile), barrier = pipeline[step], pipeline.acquire(step)
    sm90.tma_load(queries, q, (batch, first, head, 0), barrier)
    sm90.tma_load(out_grads, out_grad, (batch, first, head, 0), barrier)
    for part in unrolled(terms_tile.rows // GROUP_ROWS):
        rows = terms_tile.subtile(part * GROUP_ROWS, 0, GROUP_ROWS, TERMS)
        sm90.tma_load(rows, terms, (batch, head, (first + part * GROUP_ROWS) * TERMS), barrier)


@device_function
def load_keys(pipeline, step, k, v, problem, batch, kv_head, first):
    (keys, values), barrier = pipeline[step], pipeline.acquire(step)
    sm90.tma_load(keys, k, (batch, first, problem.key_slot + kv_head, 0), barrier)
    sm90.tma_load(values, v, (batch, first, problem.value_slot + kv_head, 0), barrier)


@device_function
def terms_offset(scores, i, j, by_key):
    """How far the terms of an element's query lie from those of this lane's first. Their rows are not padded."""
    return (scores.column_offset(j) if by_key else scores.row_offset(i)) * TERMS


@device_function
def make_probabilities(scores, terms, by_key):
    """In place. It needs no dO @ V.T, and so runs while that product does."""
    for i in unrolled(scores.shape[0]):
        for j in unrolled(scores.shape[1]):
            row = load_vector(terms, terms_offset(scores, i, j, by_key), 2)
            scores[i, j] = fast_exp(scores[i, j] - row[0]) * row[1]


@device_function
def make_score_grads(grads, probabilities, terms, has_hidden, by_key):
    """In place, dO @ V.T becomes dS. A NaN in a hidden value stays out of it."""
    if has_hidden:
        for i in unrolled(grads.shape[0]):
            for j in unrolled(grads.shape[1]):
                grads[i, j] = float32(0) if probabilities[i, j] == float32(0) else grads[i, j]
    for i in unrolled(grads.shape[0]):
        for j in unrolled(grads.shape[1]):
            grads[i, j] = probabilities[i, j] * (grads[i, j] - load(terms, terms_offset(grads, i, j, by_key) + 2))


@functools.cache
def query_kernel(dtype: np.dtype, size: int) -> tuple[Any, SharedStorage]:
    smem = _storage(dtype, size, has_resident_terms=True)

    @device_function
    def produce(q, k, v, out_grad, terms, limits, problem, schedule):
        step = int32(0)
        for turn in rolled(own_jobs(schedule)):
            job = locate(schedule, turn)
            kv_head = divmod32(job.head, problem.group)[0]
            first_key, steps = key_steps(problem, limits, job, STEP)
            load_queries(smem.resident, turn, q, out_grad, terms, job.batch, job.head, job.first_row)
            for index in rolled(steps):
                load_keys(smem.streamed, step, k, v, problem, job.batch, kv_head, first_key + index * STEP)
                step = int32(step + 1)

    @device_function
    def consume(q_grad, limits, problem, schedule, group):
        step = int32(0)
        for turn in rolled(own_jobs(schedule)):
            job = locate(schedule, turn)
            first_key, steps = key_steps(problem, limits, job, STEP)
            queries, out_grads, terms = smem.resident[turn]
            query_grads = fragment(WARP_ROWS, size, float32)
            own_terms = terms.row(warp_row(group) + query_grads.lane_row)
            smem.resident.wait(turn)
            for index in rolled(steps):
                corner = Corner(job.batch, job.head, job.first_row + warp_row(group), first_key + index * STEP)
                keys, values = smem.streamed[step]
                scores, grads = fragment(WARP_ROWS, STEP, float32), fragment(WARP_ROWS, STEP, float32)
                smem.streamed.wait(step)
                sm90.wgmma(scores, group_rows(queries, group), keys.T, accumulate=False)
                sm90.wgmma(grads, group_rows(out_grads, group), values.T, accumulate=False)
                sm90.wgmma_wait(1, scores)
                make_scores(scores, None, problem, limits, corner, False)
                make_probabilities(scores, own_terms, False)

                sm90.wgmma_wait(0, grads)
                has_hidden = may_hide(None, problem, limits, job.first_row, ROWS, corner.key, STEP)
                make_score_grads(grads, scores, own_terms, has_hidden, False)
                if has_hidden:
                    sm90.named_barrier(BOTH_GROUPS, CONSUMER_THREADS)
                    zero_non_finite(keys, None)

                sm90.wgmma(query_grads, grads, keys)
                sm90.wgmma_wait(0, query_grads)
                smem.streamed.release(step)
                step = int32(step + 1)
            query_grads *= problem.scale
            write_rows(q_grad, job.batch, job.first_row, job.head, queries, query_grads, group)
            smem.resident.release(turn)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 1))
    def attention_query_grad_sm90(q, k, v, out_grad, terms, q_grad, limits, given, schedule):
        """dQ. Queries are resident, and keys and values stream. The first six arguments are tensor maps."""
        smem.resident.init()
        smem.streamed.init()
        group = sm90.warpgroup_index()
        if group == 0:
            sm90.setmaxnreg_dec(PRODUCER_REGISTERS)
            if warp_index() == 0 and sm90.elect_one():
                produce(q, k, v, out_grad, terms, limits, shifted(given, limits), schedule)
        else:
            sm90.setmaxnreg_inc(CONSUMER_REGISTERS)
            consume(q_grad, limits, shifted(given, limits), schedule, group)

    return attention_query_grad_sm90, smem


@device_function
def query_steps(problem, limits, job):
    """The first query that sees a job's keys, and the number of steps for each of the heads that share them."""
    first, end = query_range(problem, limits, job.batch, job.first_row, ROWS)
    return int32(first), int32((end - first + STEP - 1) // STEP)


@functools.cache
def key_value_kernel(dtype: np.dtype, size: int) -> tuple[Any, SharedStorage]:
    smem = _storage(dtype, size, has_resident_terms=False)

    @device_function
    def produce(q, k, v, out_grad, terms, limits, problem, schedule):
        step = int32(0)
        for turn in rolled(own_jobs(schedule)):
            job = locate(schedule, turn)
            first_query, steps = query_steps(problem, limits, job)
            load_keys(smem.resident, turn, k, v, problem, job.batch, job.head, job.first_row)
            for member in rolled(problem.group):
                for index in rolled(steps):
                    head, query = job.head * problem.group + member, first_query + index * STEP
                    load_queries(smem.streamed, step, q, out_grad, terms, job.batch, head, query)
                    step = int32(step + 1)

    @device_function
    def consume(k_grad, v_grad, limits, problem, schedule, group):
        step = int32(0)
        for turn in rolled(own_jobs(schedule)):
            job = locate(schedule, turn)
            first_query, steps = query_steps(problem, limits, job)
            keys, values = smem.resident[turn]
            key_grads, value_grads = fragment(WARP_ROWS, size, float32), fragment(WARP_ROWS, size, float32)
            smem.resident.wait(turn)
            for index in rolled(steps * problem.group):
                query = int32(first_query + divmod32(index, steps)[1] * STEP)
                corner = Corner(job.batch, job.head, query, int32(job.first_row + warp_row(group)))  # type: ignore[arg-type]
                queries, out_grads, terms = smem.streamed[step]
                scores, grads = fragment(WARP_ROWS, STEP, float32), fragment(WARP_ROWS, STEP, float32)
                smem.streamed.wait(step)
                sm90.wgmma(scores, group_rows(keys, group), queries.T, accumulate=False)
                sm90.wgmma(grads, group_rows(values, group), out_grads.T, accumulate=False)
                sm90.wgmma_wait(1, scores)
                make_scores(scores, None, problem, limits, corner, True)
                make_probabilities(scores, terms.row(scores.lane_column), True)

                sm90.wgmma_wait(0, grads)
                has_hidden = may_hide(None, problem, limits, corner.query, STEP, corner.key, WARP_ROWS)
                make_score_grads(grads, scores, terms.row(scores.lane_column), has_hidden, True)

                sm90.wgmma(value_grads, scores, out_grads)
                sm90.wgmma(key_grads, grads, queries)
                sm90.fence_proxy_async()  # our reads of the terms come before TMA's next write there
                sm90.wgmma_wait(0, value_grads, key_grads)
                smem.streamed.release(step)
                step = int32(step + 1)
            key_grads *= problem.scale
            write_rows(k_grad, job.batch, job.first_row, problem.key_slot + job.head, keys, key_grads, group)
            write_rows(v_grad, job.batch, job.first_row, problem.value_slot + job.head, values, value_grads, group)
            smem.resident.release(turn)

    @cuda.jit(lineinfo=True, launch_bounds=(BLOCK_THREADS, 1))
    def attention_key_value_grad_sm90(q, k, v, out_grad, terms, k_grad, v_grad, limits, given, schedule):
        """dK and dV. Keys and values are resident, and the queries of every head that uses them stream.

        Scores are computed as K @ Q.T, so that P.T and dS.T arise in registers, ready to be multiplied.
        """
        smem.resident.init()
        smem.streamed.init()
        group = sm90.warpgroup_index()
        if group == 0:
            sm90.setmaxnreg_dec(PRODUCER_REGISTERS)
            if warp_index() == 0 and sm90.elect_one():
                produce(q, k, v, out_grad, terms, limits, shifted(given, limits), schedule)
        else:
            sm90.setmaxnreg_inc(CONSUMER_REGISTERS)
            consume(k_grad, v_grad, limits, shifted(given, limits), schedule, group)

    return attention_key_value_grad_sm90, smem

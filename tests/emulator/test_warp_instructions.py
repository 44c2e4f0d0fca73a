"""Shuffles, votes, atomics and tensor-core instructions, against the PTX manual's description of each lane."""

import numpy as np
import pytest

from tests.emulator.snippets import compute, kernel
from toolkit.emulator import launch

LANE = np.arange(32, dtype=np.uint32)
VALUES = np.random.default_rng(0).integers(0, 5, 32, np.uint32)
GROUP, IN_GROUP = LANE // 4, LANE % 4


@pytest.mark.parametrize("width", [32, 8])
def test_shuffles(width):
    segment, first, offset = (32 - width) << 8, LANE // width * width, LANE % width
    expected = {
        f"up.b32 d, a, 3, {segment}": np.where(offset >= 3, LANE - 3, LANE),
        f"down.b32 d, a, 3, {segment | 31}": np.where(offset + 3 < width, LANE + 3, LANE),
        f"bfly.b32 d, a, 5, {segment | 31}": LANE ^ 5,
        f"idx.b32 d, a, 13, {segment | 31}": first + 13 % width,
    }
    for operands, source in expected.items():
        np.testing.assert_array_equal(compute(f"shfl.sync.{operands}, -1;", np.uint32, LANE + 100), source + 100)
    body = f"shfl.sync.down.b32 %r0|%p0, a, 3, {segment | 31}, -1; selp.u32 d, 1, 0, %p0;"
    np.testing.assert_array_equal(compute(body, np.uint32, LANE), offset + 3 < width)


def mask_of(condition):
    return sum(1 << int(lane) for lane in np.flatnonzero(condition))


@pytest.mark.parametrize("threads", [32, 19])
def test_votes_and_reductions_see_only_threads_that_exist(threads):
    values = VALUES[:threads]
    expected = {
        "setp.gt.u32 %p0, a, 2; vote.sync.ballot.b32 d, !%p0, -1;": mask_of(values <= 2),
        "setp.lt.u32 %p0, a, 9; vote.sync.all.pred %p1, %p0, -1; selp.u32 d, 1, 0, %p1;": 1,
        "setp.gt.u32 %p0, a, 9; vote.sync.any.pred %p1, %p0, -1; selp.u32 d, 1, 0, %p1;": 0,
        "activemask.b32 d;": 2**threads - 1,
        "match.any.sync.b32 d, a, -1;": [mask_of(values == value) for value in values],
        "match.all.sync.b32 d|%p0, a, -1;": 0,
        "redux.sync.add.u32 d, a, -1;": values.sum(),
        "redux.sync.max.s32 d, a, -1;": values.max(),
    }
    for body, result in expected.items():
        np.testing.assert_array_equal(compute(body, np.uint32, values), result, body)


def test_each_half_of_a_warp_can_have_its_own_mask():
    masks = np.where(LANE < 16, 0xFFFF, 0xFFFF0000).astype(np.uint32)
    sums = compute("redux.sync.add.u32 d, a, b;", np.uint32, VALUES, masks)
    np.testing.assert_array_equal(sums, np.repeat(VALUES.reshape(2, 16).sum(axis=1), 16))


def test_barrier_reductions():
    values = np.arange(100, dtype=np.uint32)
    assert set(compute("setp.lt.u32 %p0, a, 70; bar.red.popc.u32 d, 0, !%p0;", np.uint32, values)) == {30}
    for name, result in [("and", 0), ("or", 1)]:
        body = f"setp.lt.u32 %p0, a, 70; bar.red.{name}.pred %p1, 0, %p0; selp.u32 d, 1, 0, %p1;"
        assert set(compute(body, np.uint32, values)) == {result}


@pytest.mark.parametrize(
    ("operation", "dtype", "update"),
    [
        ("add.u32", np.uint32, lambda old, x: old + x),
        ("add.f32", np.float32, lambda old, x: old + x),
        ("add.f64", np.float64, lambda old, x: old + x),
        ("add.noftz.f16", np.float16, lambda old, x: old + x),
        ("max.s64", np.int64, max),
        ("min.u32", np.uint32, min),
        ("xor.b32", np.uint32, lambda old, x: old ^ x),
        ("exch.b64", np.uint64, lambda old, x: x),
        ("inc.u32", np.uint32, lambda old, x: 0 if old >= x else old + 1),
        ("dec.u32", np.uint32, lambda old, x: x if old == 0 or old > x else old - 1),
    ],
)
def test_atomics_apply_each_lane_in_turn(operation, dtype, update):
    expected = [0]
    for value in VALUES[:-1].tolist():
        expected.append(update(expected[-1], value))
    body = f""".shared .align 8 .b8 cell[8]; st.shared.u64 [cell], 0; bar.sync 0;
        atom.shared.{operation} d, [cell], a;"""
    assert compute(body, dtype, VALUES.astype(dtype)).tolist() == expected


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transposed):
    matrices, result = np.arange(256, dtype=np.uint16).reshape(4, 8, 8), np.zeros((32, 4, 2), np.uint16)
    registers = ", ".join(f"%r{index}" for index in range(count))
    body = f""".shared .align 16 .b8 tile[512]; mov.u32 %r8, tile; mad.lo.u32 %r8, %t, 16, %r8;
        mad.wide.u32 source, %t, 16, source; mad.wide.u32 out, %t, 16, out;
        cp.async.cg.shared.global [%r8], [source], 16; cp.async.wait_all; bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {{{registers}}}, [%r8];
        st.global.v4.b32 [out], {{%r0, %r1, %r2, %r3}};"""
    launch(kernel(body, ["source", "out"]), 1, 32, matrices, result)
    matrices = matrices.transpose(0, 2, 1) if transposed else matrices
    for half in range(2):
        np.testing.assert_array_equal(result[:, :count, half].T, matrices[:count, GROUP, 2 * IN_GROUP + half])


def test_cp_async_fills_with_zeros_and_reads_no_further_than_asked():
    source, result = np.arange(1, 41, dtype=np.uint8), np.ones(64, np.uint8)
    body = """.shared .align 16 .b8 tile[64]; mov.u32 %r8, tile; mad.lo.u32 %r8, %t, 16, %r8;
        mad.wide.u32 source, %t, 16, source; mad.wide.u32 out, %t, 16, out;
        mad.lo.s32 %r9, %t, -16, 40; max.s32 %r9, %r9, 0; min.s32 %r9, %r9, 16;
        cp.async.ca.shared.global [%r8], [source], 16, %r9; cp.async.commit_group; cp.async.wait_group 0;
        ld.shared.v2.b64 {%rd0, %rd1}, [%r8]; st.global.v2.b64 [out], {%rd0, %rd1};"""
    launch(kernel(body, ["source", "out"]), 1, 4, source, result)
    assert result.tolist() == [*range(1, 41), *[0] * 24]


@pytest.mark.parametrize(
    ("shape", "type", "dtype", "sum_type", "sum_dtype"),
    [
        ("m16n8k16", "f16", np.float16, "f32", np.float32),
        ("m16n8k16", "f16", np.float16, "f16", np.float16),
        ("m16n8k8", "f16", np.float16, "f32", np.float32),
        ("m16n8k8", "tf32", np.float32, "f32", np.float32),
        ("m16n8k16", "s8", np.int8, "s32", np.int32),
    ],
)
def test_mma(shape, type, dtype, sum_type, sum_dtype):
    depth, packed = int(shape.partition("k")[2]), 4 // np.dtype(dtype).itemsize
    a, b, c = (np.random.default_rng(0).integers(-5, 5, size) for size in [(16, depth), (depth, 8), (16, 8)])
    steps = [[first + packed * IN_GROUP + each for each in range(packed)] for first in range(0, depth, 4 * packed)]

    def accumulators(matrix):
        return [matrix[GROUP + band, 2 * IN_GROUP + each] for band in (0, 8) for each in (0, 1)]

    fragments = {
        "a": np.array([a[GROUP + band, k] for step in steps for band in (0, 8) for k in step], dtype).T.copy(),
        "b": np.array([b[k, GROUP] for step in steps for k in step], dtype).T.copy(),
        "c": np.array(accumulators(c), sum_dtype).T.copy(),
    }
    body, lists = "", {}
    for name, fragment in fragments.items():
        count = fragment[0].nbytes // 4
        lists[name] = "{" + ", ".join(f"%{name}_{index}" for index in range(count)) + "}"
        body += f""".reg .b32 %{name}_<4>; mad.wide.u32 {name}, %t, {4 * count}, {name};
            ld.global{f".v{count}" * (count > 1)}.b32 {lists[name]}, [{name}];"""
    body += f"""mma.sync.aligned.{shape}.row.col.{sum_type}.{type}.{type}.{sum_type}
        {lists["c"]}, {lists["a"]}, {lists["b"]}, {lists["c"]}; st.global.v{count}.b32 [c], {lists["c"]};"""
    profile = launch(kernel(body, fragments), 1, 32, *fragments.values())
    np.testing.assert_array_equal(fragments["c"].T, accumulators(a @ b + c))
    assert profile.counts.flops == 2 * 16 * 8 * depth

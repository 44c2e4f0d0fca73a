"""Hopper PTX from Triton and CuTe, whose layouts owe nothing to ours: as it is, and with a fault planted."""

import re

import numpy as np
import pytest

from tests.emulator.hopper_fixtures import HOPPER, NAMES, cute_matmul, fixture, run
from toolkit.emulator import KernelError
from toolkit.emulator.program import translate
from toolkit.jit import compiler

CUTE, CUTE_REGISTERS = "cute_matmul_mn_32", "cute_matmul_registers"
TRITON, TRITON_TMA = "triton_matmul_f16_narrow", "triton_tma_matmul_f16_transposed_b"


@pytest.mark.parametrize("sanitize", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_fixture(name, sanitize):
    actual, expected, _ = run(name, sanitize=sanitize)
    # Attention rounds its weights, which sum to 1, to float16: 2^-11 of values that are below 4.5.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=4.5 * 2.0**-11 if "attention" in name else 0)


def test_the_fixtures_cover_every_layout():
    cute = [re.findall(r"=(\w+)", fixture(name).partition("\n")[0]) for name in NAMES if name.startswith("cute")]
    layouts = {(a_major, b_major, atom) for _, _, a_major, b_major, _, atom, *_ in cute}
    assert layouts >= {(major, major, atom) for major in ("K", "MN") for atom in ("INTER", "SW32", "SW64", "SW128")}
    text = "".join(map(fixture, NAMES))
    assert len(NAMES) == 21
    assert set(re.findall(r"k\d+\.(f\d\d\.\w+)", text)) == {"f32.f16", "f16.f16", "f32.bf16", "f32.tf32"}
    assert set(re.findall(r"k\d+\.f32\.(\w+)\.\w+ \{[^}]*\},\s*\{", text)) == {"f16", "tf32"}  # A from registers
    assert "x4.trans.m8n8" in text and "tensor.4d" in text and "tensormap.replace" in text


def test_counts():
    rows, columns, depth = 200, 504, 424
    actual, _, profile = run("cute_matmul_k_128")
    assert actual.shape == (rows, columns)
    counts, blocks, steps = profile.counts, 4, 7
    assert counts.flops == 2 * 256 * 512 * 64 * steps  # tensor cores multiply the zeros of a ragged tile too
    assert counts.global_bytes == 2 * (2 * rows * depth + 2 * columns * depth + rows * columns)
    assert counts.wide_share == 1 and counts.bank_conflicts == 0
    loaded, multiplied, stored = (128 + 256) * 128, 2 * (64 + 256) * 128, 2 * 128 * 256
    assert 128 * counts.shared_wavefronts == blocks * (steps * (loaded + multiplied) + 2 * stored)


def test_blocks_on_several_cores():
    actual, expected, _ = cute_matmul(CUTE, fixture(CUTE), rows=8000, sanitize=False, compute_capability=HOPPER)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.skipif(bool(compiler.missing_compiler()), reason="needs NVIDIA's assembler")
@pytest.mark.parametrize(
    "bounds",
    [
        ".maxntid 384\n.minnctapersm 1",
        ".reqntid 512\n.minnctapersm 1",
        ".maxntid 288\n.minnctapersm 1",
        ".maxntid 128\n.minnctapersm 3",
        ".maxntid 384",
        ".maxnreg 152",
    ],
)
def test_the_register_pool_is_the_assemblers(bounds):
    ptx = fixture(CUTE).replace(".maxntid 384, 1, 1\n.minnctapersm 1", bounds)
    assembly = compiler.assemble(ptx, HOPPER)
    is_ignored = "'setmaxnreg' ignored" in "".join(assembly.remarks)
    assert translate(ptx).hopper.launch_registers == (0 if is_ignored else assembly.registers)


def planted(name, pattern, replacement):
    """The fixture with every match replaced. It keeps its lines, which errors name once Triton's own are taken out."""
    ptx, count = re.subn(pattern, replacement, re.sub(r"\.loc\s.*", "", fixture(name)))
    assert count
    return ptx


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        (CUTE, r"1, 1, 1, 1;", "1, 1, 0, 1;"),
        (CUTE, r"1, 1, 1, 1;", "1, 1, 1, 0;"),
        (CUTE, r"1, 1, 1, 1;", "-1, 1, 1, 1;"),
        (CUTE, r"x4\.trans", "x4"),
        (CUTE, r"wait_group.sync.aligned 0", "wait_group.sync.aligned 1"),  # the sums are not there yet
        (TRITON_TMA, "-4611685949707911168", str(-4611685949707911168 + 2**62)),  # descriptors with no swizzle
        (TRITON_TMA, r"wait_group.sync.aligned 1", "wait_group.sync.aligned 3"),  # the stage has been reloaded by then
        (TRITON_TMA, r"mbarrier.try_wait.*", "mov.pred complete, 1;"),  # nothing has landed
    ],
)
def test_a_mistake_shows_in_the_result(name, pattern, replacement):
    """With no sanitizer: asynchronous work takes effect late."""
    ptx = planted(name, pattern, replacement)
    if "try_wait" in pattern:
        ptx = re.sub(r"@%p\d+ mbarrier.arrive.*", "", ptx)
    actual, expected, _ = run(name, ptx, sanitize=False)
    assert (actual != expected).mean() > 0.5


WAIT, CONSUMER_WAIT = r"mbarrier\.try_wait", r"(?s)(try_wait[^;]*\], )(%r\d+)(?=[^$]*wgmma\.fence)"
PRODUCER_WAIT = r"(?s)(try_wait[^;]*\], )(%r\d+)(?=[^$]*expect_tx)"
EMPTY_COUNT = r"(?s)(mov.u32\s+%r\d+, )256(?=;[^$]*mbarrier.init)"
LOAD, STORE = "complete_tx", "bulk_group"


# Each has: the fixture, the change, what the blamed line holds, the message, and what the other line in it holds.
FAULTS = {
    "sums read early": (
        CUTE, r"wait_group.sync.aligned 0", "wait_group.sync.aligned 1",
        "cvt", "an accumulator is read before the wait for the wgmma at LINE", "wgmma.mma",
    ),
    "sums overwritten": (
        CUTE, r"(wgmma.commit_group.*)", r"\1 mov.f32 %f330, 0f00000000;",
        "mov.f32", "an accumulator is overwritten before the wait for the wgmma at LINE", "wgmma.mma",
    ),
    "A overwritten": (
        CUTE_REGISTERS, r"(?s)wgmma.wait_group.sync.aligned 0;(?=.*wgmma.mma)", "",
        "", "a register of A is overwritten before the wait for the wgmma at LINE", "wgmma.mma",
    ),
    "no wgmma fence": (CUTE, r"wgmma.fence.*", "", "wgmma.mma", "no wgmma.fence", None),
    "no wgmma fence after a write": (
        "triton_attention", r"(?s)(wgmma.fence.*)wgmma.fence.sync.aligned;", r"\1", "wgmma.mma", "no wgmma.fence", None,
    ),
    "no commit": (CUTE, r"wgmma.commit_group.*", "", LOAD, "overwrites .* while the wgmma at LINE", "wgmma.mma"),
    "stage released early": (
        CUTE, r"wait_group.sync.aligned 1", "wait_group.sync.aligned 2",
        LOAD, "TMA load overwrites .* while the wgmma at LINE .* may still be reading it", "wgmma.mma",
    ),
    "stage overwritten by cp.async": (
        TRITON, r"wait_group.sync.aligned 1", "wait_group.sync.aligned 2",
        "cp.async.c", "cp.async write overwrites .* while the wgmma at LINE", "wgmma.mma",
    ),
    "cp.async not awaited": (
        TRITON, r"cp.async.wait_group\s+2", "cp.async.wait_group 4",
        "wgmma.mma", "before this thread can know that the cp.async write at LINE", "cp.async.c",
    ),
    "no barrier before wgmma": (
        TRITON, r"(wait_group\s+2;\s+)bar.sync\s+0;", r"\1", "wgmma.mma", "which this block has never written", None,
    ),
    "no proxy fence before wgmma": (
        TRITON, r"fence.proxy.*", "", "wgmma.mma", "missing proxy fence: .* the cp.async write at LINE", "cp.async.c",
    ),
    "no proxy fence before a store": (
        CUTE, r"fence.proxy.*", "", STORE, "missing proxy fence: .* the write at LINE .* this TMA store", "stmatrix",
    ),
    "a proxy fence in one writer only": (
        CUTE, r"(fence.proxy.*)", r"setp.eq.u32 %p1, %r2, 128; @%p1 \1", STORE, "missing proxy fence", None,
    ),
    "no barrier before a store": (CUTE, r"bar.sync %r.*", "", STORE, "race in shared memory.*LINE", "stmatrix"),
    "a named barrier for half of the writers": (
        CUTE, r"bar.sync %r.*", "shr.u32 %r1, %r2, 7; bar.sync %r1, 128;",
        STORE, "race in shared memory.*LINE", "stmatrix",
    ),
    "store not awaited": (CUTE, r"cp.async.bulk.wait_group.*", "", STORE, "ends with no wait for this TMA store", None),
    "consumer's parity": (
        TRITON_TMA, r"(try_wait[^;]*\], )%r\d+", r"\g<1>1",
        "wgmma.mma", "before this thread can know that the TMA load .* the wait at LINE passed .* parity", WAIT,
    ),
    "consumer's parity never flips": (CUTE, CONSUMER_WAIT, r"\g<1>0", "", "the wait at LINE passed .* parity", WAIT),
    "producer's parity never flips": (
        CUTE, PRODUCER_WAIT, r"\g<1>1", "expect_tx", "too many arrivals.* the wait at LINE passed .* parity", WAIT,
    ),
    "producer's parity": (CUTE, PRODUCER_WAIT, r"\g<1>0", WAIT, "deadlock: .*wrong parity", None),
    "too many bytes expected": (
        CUTE, r", 20480;", ", 20496;",
        WAIT, "deadlock: .* 20480 of the 20496 bytes expected at LINE.*wrong byte count", "expect_tx",
    ),
    "too few bytes expected": (
        CUTE, r", 20480;", ", 16384;",
        WAIT, "wrong byte count: .* 20480 of the 16384 bytes expected at LINE", "expect_tx",
    ),
    "too many arrivals expected": (
        CUTE, EMPTY_COUNT, r"\g<1>257", WAIT, "(?s)deadlock: .* 256 of 257 arrivals", None,
    ),
    "too few arrivals expected": (
        CUTE, EMPTY_COUNT, r"\g<1>128", "mbarrier.arrive", "count is too small", None,
    ),
    "no barrier after the initialization": (
        CUTE, r"bar.sync\s+0;", "", WAIT, "race on the mbarrier .* the initialization at LINE", "mbarrier.init",
    ),
    "too many registers": (
        CUTE, r"u32 232", "u32 240", "setmaxnreg.inc", "deadlock: warps 8, 9, 10, 11 wait for registers", None,
    ),
    "registers the wrong way": (CUTE, r"u32 232", "u32 160", "setmaxnreg.inc", "the wrong way: .* has 168", None),
    "a warp skips the product": (
        CUTE, r"wgmma.mma_async", "setp.lt.u32 %p1, %r2, 352; @%p1 wgmma.mma_async",
        WAIT, "(?s)deadlock: .*warps 8, 9, 10 wait at LINE for the rest of the warpgroup", "wgmma.wait",
    ),
}  # fmt: skip
ALWAYS = ["producer's parity", "too many bytes expected", "too few bytes expected", "too many registers"]


@pytest.mark.parametrize(
    ("fault", "sanitize"), [*((each, True) for each in FAULTS), *((each, False) for each in ALWAYS)]
)
def test_a_planted_fault_is_named(fault, sanitize):
    name, pattern, replacement, blamed, message, other = FAULTS[fault]
    ptx = planted(name, pattern, replacement)
    with pytest.raises(KernelError) as error:
        run(name, ptx, sanitize=sanitize)
    text, lines = str(error.value), ["", *ptx.splitlines()]
    assert re.search(blamed, lines[int(re.match(r"<ptx>:(\d+): ", text)[1])]), text
    found = re.search(message.replace("LINE", r"<ptx>:(\d+)"), text)
    assert found, text
    assert other is None or re.search(other, lines[int(found[1])]), text

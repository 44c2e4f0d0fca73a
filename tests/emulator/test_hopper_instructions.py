"""Hopper's instructions one at a time, against NumPy, in the forms and faults that the fixtures lack."""

import re

import numpy as np
import pytest

from tests.emulator.hopper_fixtures import HOPPER
from tests.emulator.snippets import kernel
from toolkit.emulator import KernelError, TensorMap, launch
from toolkit.jit import compiler

SHARED = ".extern .shared .align 1024 .b8 memory[]; .shared .align 8 .b64 full; .shared .align 8 .b64 empty;"
SHARED_BYTES = 16384
FIRST = ".reg .pred %first; setp.eq.u32 %first, %t, 0; .reg .b32 %s, %warp; mov.u32 %s, memory; shr.u32 %warp, %t, 5;\n"


def hopper_kernel(body, **arguments):
    """%first is set in thread 0, %warp is the warp, and %s is the address of dynamic shared memory."""
    ptx = kernel(FIRST + body, arguments, SHARED).replace("8.0\n.target sm_80", "8.6\n.target sm_90a")
    for name in (name for name, value in arguments.items() if isinstance(value, TensorMap)):
        ptx = ptx.replace(f".u64 {name}_parameter", f".align 64 .b8 {name}_parameter[128]")
        ptx = ptx.replace(f"ld.param.u64 {name}, [{name}_parameter]", f"cvta.param.u64 {name}, {name}_parameter")
    return ptx


def run(body, threads=32, blocks=1, sanitize=True, **arguments):
    options = {"shared_bytes": SHARED_BYTES, "compute_capability": HOPPER, "sanitize": sanitize}
    return launch(hopper_kernel(body, **arguments), blocks, threads, *arguments.values(), **options)


def fails(body, problem, *args, **arguments):
    """The error must name the line that ends in `// here`."""
    lines = hopper_kernel(body, **arguments).splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if text.endswith("// here"))
    with pytest.raises(KernelError, match=f"^<ptx>:{line}: .*{problem}"):
        run(body, *args, **arguments)


def init(full=1, empty=1):
    opcode = "@%first mbarrier.init.shared.b64"
    return f"{opcode} [full], {full}; {opcode} [empty], {empty}; bar.sync 0;\n"


def wait(name="full", parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p3, [{name}], {parity}; @!%p3 bra again; }}"


def expect(size):
    return f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [full], {size};\n"


def load(size, source="x", offset=0):
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"@%first {opcode} [%s+{offset}], [{source}], {size}, [full];"


def store(size, target="y"):
    return f"@%first cp.async.bulk.global.shared::cta.bulk_group [{target}], [%s], {size};"


def load_box(*corner):
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    return f"@%first {opcode} [%s], [x, {{{', '.join(map(str, corner[::-1]))}}}], [full];"


def store_box(*corner):
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
    return f"@%first {opcode} [y, {{{', '.join(map(str, corner[::-1]))}}}], [%s];"


COMMIT = "cp.async.bulk.commit_group;"
FLUSH = f"{COMMIT} cp.async.bulk.wait_group 0;\n"
ARRIVE = "mbarrier.arrive.shared.b64 _, "

# TMA

BOXES = [  # dtype, shape, box, corner
    (np.uint8, (203,), (96,), (128,)),
    (np.float16, (9, 40), (4, 16), (7, 32)),
    (np.float32, (3, 5, 12), (2, 4, 8), (2, 3, 8)),
    (np.float64, (2, 3, 4, 6), (2, 2, 3, 4), (0, 2, 2, 4)),
    (np.int16, (2, 3, 2, 3, 16), (2, 2, 1, 2, 8), (1, 2, 1, 0, 8)),
]


def numbered(shape, dtype):
    return (1 + np.arange(np.prod(shape)) % 250).astype(dtype).reshape(shape)


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize(("dtype", "shape", "box", "corner"), BOXES)
def test_a_load_fills_what_is_outside_with_zeros(dtype, shape, box, corner, is_before):
    x, y = numbered(shape, dtype), np.ones(box, dtype)
    corner = (*(1 - size for size in box[:-1]), -16 // x.itemsize) if is_before else corner
    body = f"{init()}{expect(y.nbytes)}{load_box(*corner)}{wait()}{store(y.nbytes)}{FLUSH}"
    profile = run(body, x=TensorMap(x, box, 0), y=y)
    padded = np.pad(x, [(size, size) for size in box])
    expected = padded[tuple(slice(size + first, 2 * size + first) for size, first in zip(box, corner, strict=True))]
    np.testing.assert_array_equal(y, expected)
    assert profile.counts.global_bytes == y.nbytes + np.count_nonzero(expected) * x.itemsize


@pytest.mark.parametrize(("dtype", "shape", "box", "corner"), BOXES)
def test_a_store_is_clipped(dtype, shape, box, corner):
    x, whole = numbered(box, dtype), np.zeros(np.prod(shape) + 64, dtype)
    body = f"{init()}{expect(x.nbytes)}{load(x.nbytes)}{wait()}{store_box(*corner)}{FLUSH}"
    run(body, x=x, y=TensorMap(whole, box, 0, shape, start=16))
    expected = np.zeros(np.add(shape, box), dtype)
    expected[tuple(slice(first, first + size) for size, first in zip(box, corner, strict=True))] = x
    np.testing.assert_array_equal(whole, np.pad(expected[tuple(map(slice, shape))].ravel(), (16, 48)))


X, Y = np.zeros((8, 64), np.float16), np.zeros((8, 64), np.float16)
READ_ONLY = np.broadcast_to(X, X.shape)
LOADED = f"{init()}{expect(1024)}{load(1024)}{wait()}\n"


@pytest.mark.parametrize(
    ("body", "x", "problem"),
    [
        (load_box(0, 4), TensorMap(X, (8, 64)), "coordinate 4; a box must start at a multiple of 16 bytes"),
        (load_box(0), TensorMap(X, (8, 64)), "no tensor map of 1 axes"),
        (load_box(0, 0), np.zeros(16), "no tensor map of 2 axes"),
        (load_box(0, 0), TensorMap(X, (8, 32)), "rows of 64 bytes.*the swizzle's span"),
        (load_box(0, 0).replace("[%s]", "[%s+64]"), TensorMap(X, (8, 64)), "misaligned TMA load.* multiple of 128"),
        (load_box(0, 0), TensorMap(X, (256, 64)), "out-of-bounds TMA load.* byte 16384 of dynamic shared memory"),
        (load(24), X, "rows of 24 bytes"),
        (load(1040), X, "out-of-bounds TMA load.* element 512 of argument `0`"),
        (load(16).replace("[full]", "[%s]"), X, "mbarrier at byte 0 of dynamic .* has not been initialized"),
        (store(16, "x"), READ_ONLY, "TMA store .* read-only"),
        (store_box(-1, 0).replace("[y", "[x"), TensorMap(X, (8, 64)), "coordinate -1.*cannot be negative"),
        (f"@%first mbarrier.inval.shared.b64 [full]; {ARRIVE}[full];", X, "has not been initialized"),
        ("mbarrier.arrive.b64 _, [x];", X, "wants an address in shared memory"),
        ("mbarrier.init.shared.b64 [full], 0;", X, "count of 0"),
        (f"{ARRIVE}[full];", X, "too many arrivals: 32 more"),
        (
            f"{load(16)} @%first {ARRIVE}[full];",
            X,
            "wrong byte count.* none were expected",
        ),
    ],
)
def test_a_bad_copy_or_mbarrier_is_always_refused(body, x, problem):
    with pytest.raises(KernelError, match=problem):
        run(init() + body, sanitize=False, x=x)


def test_a_tensor_map_needs_an_aligned_array_and_a_parameter_of_its_own():
    with pytest.raises(ValueError, match="argument `0` maps an array that does not start at a multiple of 16"):
        run("", x=TensorMap(X.ravel()[1:257], (64,)))
    with pytest.raises(TypeError, match=r"argument 0 is a tensor map; wanted a value for a \.u64"):
        launch(kernel("", ["x"]), 1, 1, TensorMap(X, (8, 64)))


def test_a_load_is_there_only_after_its_wait():
    x, y = np.arange(32, dtype=np.uint32), np.zeros(32, np.uint32)
    read = "\nmad.lo.u32 %r1, %t, 4, %s; ld.shared.u32 %r2, [%r1]; // here\n"
    write = "mad.wide.u32 y, %t, 4, y; st.global.u32 [y], %r2;"
    start = f"{init()}{expect(128)}{load(128)}"
    run(start + wait() + read + write, x=x, y=y)
    np.testing.assert_array_equal(y, x)
    run(start + read + wait() + write, sanitize=False, x=x, y=y)
    assert (y == 2**32 - 1).all()
    fails(start + read + wait() + write, "before this thread can know that the TMA load .* has landed", x=x, y=y)
    first_waits = f"{start} @!%first bra past; {wait()} past: "
    fails(first_waits + read + write, r"(?s:.*)thread \(1, 0, 0\)", x=x, y=y)
    run(first_waits + "bar.warp.sync -1;" + read + write, x=x, y=y)
    fails(f"{start} // here\n", "ends with no wait for this TMA load", x=x)


def test_a_store_reads_until_its_wait():
    x, y = numbered(256, np.uint32), np.zeros(256, np.uint32)
    start, write = f"{LOADED}{store(1024)}{COMMIT}\n", "st.shared.u32 [%s], 0; // here\n"
    read_wait = "cp.async.bulk.wait_group.read 0;"
    run(f"{start}{read_wait} bar.sync 0; {write}", x=x, y=y)
    np.testing.assert_array_equal(y, x)
    run(start + write + read_wait, sanitize=False, x=x, y=y)
    assert y[0] == 0
    for between in "", read_wait, "cp.async.bulk.wait_group.read 1; bar.sync 0;":  # only thread 0 has waited
        fails(start + between + write + read_wait, "write overwrites .* while the TMA store", x=x, y=y)


def test_a_store_is_in_global_memory_only_after_a_full_wait():
    start, read = f"{LOADED}{store(1024)}{COMMIT}\n", "bar.sync 0; ld.global.u32 %r1, [y]; // here\n"
    run(f"{start} cp.async.bulk.wait_group 0; {read}", x=X, y=Y)
    fails(f"{start} cp.async.bulk.wait_group.read 0; {read}", "before the wait for the TMA store", x=X, y=Y)


def test_stores_by_two_blocks_race():
    body = f"mad.wide.u32 x, %b, 1024, x; {LOADED}{store(1024)} // here\n{FLUSH}"
    fails(body, "between blocks: this TMA store .* the TMA store", 32, 2, x=numbered(512, np.uint32), y=Y.copy())


def test_a_load_over_a_plain_write_needs_a_proxy_fence():
    body = f"st.shared.u32 [%s], 1; FENCE {init()}{expect(16)}{load(16)} // here\n{wait()}"
    run(body.replace("FENCE", "fence.proxy.async;"), x=X)
    for fence in "", "fence.proxy.async.global;", "fence.acq_rel.cta;":
        fails(body.replace("FENCE", fence), "missing proxy fence", x=X)


# mbarriers and named barriers

WRITE = "mad.lo.u32 %r1, %t, 4, %s; st.shared.u32 [%r1], %t;"
READ_NEXT_WARP = "add.u32 %r2, %t, 32; and.b32 %r2, %r2, 63; mad.lo.u32 %r2, %r2, 4, %s; ld.shared.u32 %r3, [%r2];"


def by_warp(*bodies):
    cases = (
        f"setp.ne.u32 %p0, %warp, {warp}; @%p0 bra not{warp};\n{body}\nnot{warp}:" for warp, body in enumerate(bodies)
    )
    return "\n".join(cases) + "\n"


@pytest.mark.parametrize("verb", ["test_wait", "try_wait"])
def test_an_mbarrier_with_states_is_a_barrier(verb):
    y = np.zeros(64, np.uint32)
    sync = f"""{{ mbarrier.arrive.shared.b64 %rd1, [full];
        again: mbarrier.{verb}.shared.b64 %p1, [full], %rd1; @%p1 bra done; nanosleep.u32 20; bra again; done: }}"""
    rounds = f"{WRITE} {sync} {READ_NEXT_WARP} {sync}" * 3
    run(f"{init(64)}{rounds} mad.wide.u32 y, %t, 4, y; st.global.u32 [y], %r3;", 64, y=y)
    np.testing.assert_array_equal(y, np.roll(np.arange(64), 32))
    with pytest.raises(KernelError, match=r"deadlock: warps 0, 1 wait .* 64 of 65 arrivals"):
        run(init(65) + sync, 64, sanitize=False)


def test_an_arrival_vouches_only_for_the_lanes_that_it_has_met():
    def body(meeting):
        return init() + by_warp(f"{WRITE} {meeting} @%first {ARRIVE}[full];", f"{wait()} {READ_NEXT_WARP} // here")

    run(body("bar.warp.sync -1;"), 64)
    fails(body(""), r"race in shared memory between warps.* by thread \(1, 0, 0\)", 64)


def test_a_writer_must_wait_for_every_reader():
    def body(count, last):
        read = "ld.shared.u32 %r1, [%s];"
        write = f"{wait('empty')} st.shared.u32 [%s], 2; // here"
        return f"st.shared.u32 [%s], 1; {init(empty=count)}" + by_warp(f"{read} {ARRIVE}[empty];", read + last, write)

    run(body(64, f"{ARRIVE}[empty];"), 96)
    fails(body(32, ""), r"race in shared memory.* the read .* by thread \(32, 0, 0\)", 96)


def test_a_wait_that_the_next_phase_may_overtake():
    """It passes in the emulator's order of the warps, and would hang if its warp were slower."""
    signal, pause = f"@%first {ARRIVE}[full]; {wait()}", "mbarrier.test_wait.parity.shared.b64 %p1, [empty], 0;"
    again = f"@%first {ARRIVE}[full];"
    fails(init() + by_warp(signal + pause + again, f"{wait()} // here"), "this wait could hang", 64)
    run(init(empty=32) + by_warp(signal + wait("empty") + again, f"{wait()} {ARRIVE}[empty];"), 64)


def test_a_wait_that_skips_a_phase():
    two_phases = f"@%first {ARRIVE}[full]; {wait()} @%first {ARRIVE}[full];"
    fails(init() + by_warp(two_phases, f"{wait(parity=1)} // here"), "could pass two phases early", 64)


@pytest.mark.parametrize("capability", [(7, 5), HOPPER])
def test_a_named_barrier_orders_only_its_own_warps(capability):
    def launch_with(*bodies):
        launch(hopper_kernel(by_warp(*bodies)), 1, 128, shared_bytes=512, compute_capability=capability)

    read = "ld.shared.u32 %r3, [%s+4];"
    launch_with(f"{WRITE} bar.arrive 1, 64;", "", f"bar.sync 1, 64; {read}")
    launch_with(f"{WRITE} bar.arrive 1, 64;", "bar.sync 1, 64; bar.arrive 2, 64;", f"bar.sync 2, 64; {read}")
    for bodies in [
        (f"{WRITE} bar.sync 1, 64;", "bar.sync 1, 64;", f"bar.sync 2, 64; {read}", "bar.sync 2, 64;"),
        (f"{WRITE} bar.sync 1, 64;", f"bar.arrive 1, 64; {read}"),  # an arrival learns nothing
    ]:
        with pytest.raises(KernelError, match="race in shared memory between warps"):
            launch_with(*bodies)
    with pytest.raises(KernelError, match="barrier 1 has just opened for other warps"):
        launch_with(*["bar.sync 1, 64;"] * 4)
    with pytest.raises(KernelError, match="deadlock"):
        launch_with("bar.sync 1, 96;", "bar.sync 1, 96;")


# Warp instructions


@pytest.mark.parametrize("transpose", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix(count, transpose):
    x, y = numbered((4, 8, 8), np.uint16), np.zeros((count, 8, 8), np.uint16)
    loads = "".join(f"ld.global.u32 %r{index}, [x+{128 * index}];" for index in range(count))
    registers = ", ".join(f"%r{index}" for index in range(count))
    body = f"""mad.wide.u32 x, %t, 4, x; {loads} xor.b32 %r9, %t, 7; mad.lo.u32 %r9, %r9, 16, %s;
        stmatrix.sync.aligned.m8n8.x{count}{transpose}.shared.b16 [%r9], {{{registers}}};
        fence.proxy.async; bar.sync 0; {store(y.nbytes)}{FLUSH}"""
    run(body, x=x, y=y)
    np.testing.assert_array_equal(y[:, ::-1], (x.swapaxes(1, 2) if transpose else x)[:count])


def test_elect_picks_one_member():
    y = np.zeros((32, 2), np.uint32)
    body = """setp.lt.u32 %p0, %t, 8; @%p0 ret; elect.sync %r1|%p1, 0xFFFFFF00; selp.u32 %r2, 1, 0, %p1;
        mad.wide.u32 y, %t, 8, y; st.global.v2.u32 [y], {%r1, %r2};"""
    run(body, y=y)
    (leader,) = np.flatnonzero(y[:, 1])
    assert leader >= 8 and (y[8:, 0] == leader).all()


# wgmma, with operands of unswizzled core matrices: 256 bytes from one to the next along m or n, and 128 along k.

DESCRIPTORS = """.reg .f32 %d<128>, %e<128>; .reg .b64 %a, %w;
    bfe.u32 %r1, %s, 4, 14; cvt.u64.u32 %a, %r1; or.b64 %a, %a, 0x1000080000; add.u64 %w, %a, 128;\n"""
FENCE, COMMIT_PRODUCTS = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"


def product(n, adds, sums="%d", a="%a"):
    registers = ", ".join(f"{sums}{index}" for index in range(n // 2))
    return f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{registers}}}, {a}, %w, {adds}, 1, 1, 0, 0;"


def finish(groups_left=0):
    return f"{COMMIT_PRODUCTS} wgmma.wait_group.sync.aligned {groups_left};\n"


def move(n, target, source):
    return "".join(f"mov.f32 {target}{index}, {source}{index};" for index in range(n // 2))


def multiply(n, body, problem=None, threads=128):
    """Run `body` with A and B loaded, and return the sums that it leaves in %d, over A B."""
    matrix = np.random.default_rng(n).integers(1, 9, (64 + n, 16)).astype(np.float16)
    x, y = np.ascontiguousarray(matrix.reshape(-1, 8, 2, 8).swapaxes(1, 2)), np.zeros((n // 2, 128), np.float32)
    stores = "".join(f"st.global.f32 [y+{512 * index}], %d{index};" for index in range(n // 2))
    body = f"{DESCRIPTORS}{init()}{expect(x.nbytes)}{load(x.nbytes)}{wait()}{FENCE}\n{body}\n"
    body += f"mad.wide.u32 y, %t, 4, y; {stores}"
    if problem:
        return fails(body, problem, threads, x=x, y=y)
    run(body, threads, x=x, y=y)
    sums = y.reshape(n // 8, 2, 2, 4, 8, 4).transpose(3, 1, 4, 0, 5, 2)  # warp, half, g; tile, t, odd
    return sums.reshape(64, n) / (matrix[:64].astype(np.float32) @ matrix[64:].astype(np.float32).T)


def test_every_width():
    for n in range(8, 257, 8):
        assert (multiply(n, product(n, 0) + product(n, 1) + finish()) == 2).all()


def test_scale_d_and_long_chains():
    assert (multiply(8, product(8, 0) + product(8, 1) + product(8, 0) + finish()) == 1).all()
    loop = f"mov.u32 %r5, 0; more: {product(8, 1)} add.u32 %r5, %r5, 1; setp.lt.u32 %p1, %r5, 600; @%p1 bra more;"
    assert (multiply(8, product(8, 0) + loop + finish()) == 601).all()


def test_sums_in_flight_may_be_copied_but_not_used():
    """Compilers put such copies around the tied operands of inline assembly."""
    there, back, use = move(16, "%e", "%d"), move(16, "%d", "%e"), "add.f32 %r7, %e3, %e3; // here\n"
    first, second = product(16, 0) + COMMIT_PRODUCTS + there, product(16, 1, "%e")
    assert (multiply(16, first + second + back + finish()) == 2).all()
    assert (multiply(16, first + "mov.f32 %d0, 0.0;" + finish() + use + back) == 1).all()  # %d0 was a dead copy
    multiply(16, first + use + finish(), "accumulator is read before the wait")
    multiply(16, first + second + finish(1) + use + finish(), "accumulator is read before the wait")
    # No register has the first product's sums once the second has added to them.
    multiply(16, first + second + finish() + use.replace("%e", "%d"), "accumulator is read before the wait")
    multiply(16, f"{product(16, 0)}{product(8, 1)} // here\n{finish()}", "accumulator is read before the wait")


def test_a_wait_leaves_the_newest_groups_in_flight():
    both = product(8, 0) + COMMIT_PRODUCTS + product(8, 0, "%e") + finish(1)
    assert (multiply(8, both + "add.f32 %d0, %d0, 0.0;" + finish()) == 1).all()
    multiply(8, both + "add.f32 %d0, %e0, 0.0; // here\n" + finish(), "accumulator is read before the wait")


@pytest.mark.parametrize(
    ("before", "threads", "problem"),
    [
        ("", 96, "needs all 128 threads"),
        (
            "mad.wide.u32 %w, %warp, 1, %w; shr.u64 %w, %w, 1; shl.b64 %w, %w, 1; xor.b64 %w, %w, 128;",
            128,
            "same descriptors",
        ),
        ("mad.wide.u32 %w, %t, 1, %w;", 128, "same descriptors"),
        ("add.u64 %w, %w, 890;", 128, "out-of-bounds wgmma read"),
        ("add.u64 %w, %w, 16;", 128, "never written"),
        ("or.b64 %w, %w, 0x2000000000000;", 128, "base offset"),
    ],
)
def test_a_bad_product(before, threads, problem):
    multiply(8, f"{before}{product(8, 0)} // here\n{finish()}", problem, threads)


# Architectures

NEWER = {
    FENCE: HOPPER,
    "setmaxnreg.dec.sync.aligned.u32 40;": HOPPER,
    "elect.sync %r1|%p1, -1;": (9, 0),
    "fence.proxy.async;": (9, 0),
    "fence.mbarrier_init.release.cluster;": (9, 0),
    "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%s], {%t};": (9, 0),
    COMMIT: (9, 0),
    init() + wait(parity=1): (9, 0),
    init() + "mbarrier.test_wait.parity.shared.b64 %p1, [full], 1;": (8, 0),
}


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), HOPPER, (10, 0)])
def test_an_architecture_refuses_what_the_assembler_does(capability):
    for body, first in NEWER.items():
        ptx = hopper_kernel(body)
        has_it = capability == HOPPER if first == HOPPER else capability >= first
        if has_it:
            launch(ptx, 1, 32, shared_bytes=16, compute_capability=capability, sanitize=False)
        else:
            with pytest.raises(KernelError, match=f"needs sm_{first[0]}0.* the launch is for sm_{capability[0]}"):
                launch(ptx, 1, 32, shared_bytes=16, compute_capability=capability)
        if not compiler.missing_compiler():
            assert assembles(ptx, capability) == has_it, body


def assembles(ptx, capability):
    try:
        return bool(compiler.assemble(ptx, capability))
    except RuntimeError:
        return False


@pytest.mark.parametrize(
    "body",
    [
        "barrier.cluster.arrive;",
        "barrier.cluster.wait.aligned;",
        "mapa.shared::cluster.u32 %r1, %s, 1;",
        "mov.u32 %r1, %cluster_ctarank;",
        load(16).removeprefix("@%first ").replace("bytes", "bytes.multicast::cluster").replace("];", "], 3;"),
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [x], [%s], 16;",
        "mbarrier.arrive.relaxed.cta.shared.b64 _, [full];",
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%r1, %r2, %r3, %r4}, x, x, 1, 1, 1;",
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%r1, %r2, %r3, %r4}, x, x, 1, 1, 1, 0, 0;",
    ],
)
def test_what_is_not_run_is_refused_by_name(body):
    name = "%cluster_ctarank" if body.startswith("mov") else body.split()[0].rstrip(";")
    with pytest.raises(KernelError, match=f"does not know .*`{re.escape(name)}`"):
        run(body, x=X)

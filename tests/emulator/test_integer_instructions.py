"""Integer instructions against the pseudocode of the PTX manual, in Python's unbounded integers."""

import itertools

import numpy as np
import pytest

from tests.emulator.snippets import compute

DTYPES = {
    f"{kind}{bits}": np.dtype(f"{letter}{bits // 8}") for kind, letter in ("uu", "si") for bits in (8, 16, 32, 64)
}


def samples(type, count):
    """Every combination of the edge values, then random ones."""
    dtype, random = DTYPES[type], np.random.default_rng(0)
    info = np.iinfo(dtype)
    edges = [0, 1, 7, info.max, info.min, -1 if info.min else info.max - 1]
    columns = zip(*itertools.product(edges, repeat=count), strict=True)
    return [
        np.concatenate([np.array(column, dtype), random.integers(info.min, info.max, 200, dtype, True) >> shift])
        for column, shift in zip(columns, (0, dtype.itemsize * 3, 0), strict=False)
    ]


def check(body, result_type, reference, *inputs):
    dtype = DTYPES[result_type]
    expected = [reference(*row) % 256**dtype.itemsize for row in zip(*(x.tolist() for x in inputs), strict=True)]
    assert compute(body, dtype, *inputs).view(f"u{dtype.itemsize}").tolist() == expected


def quotient(a, b):
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


BINARY = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul.lo": lambda a, b: a * b,
    "div": quotient,
    "rem": lambda a, b: a - b * quotient(a, b),
    "min": min,
    "max": max,
}


@pytest.mark.parametrize("type", ["u16", "s32", "u32", "s64", "u64"])
def test_arithmetic(type):
    a, b, c = samples(type, 3)
    bits = int(type[1:])
    for name, reference in BINARY.items():
        check(f"{name}.{type} d, a, b;", type, reference, a, b)
    check(f"mul.hi.{type} d, a, b;", type, lambda a, b: a * b >> bits, a, b)
    check(f"mad.lo.{type} d, a, b, c;", type, lambda a, b, c: a * b + c, a, b, c)
    check(f"sad.{type} d, a, b, c;", type, lambda a, b, c: abs(a - b) + c, a, b, c)
    if bits < 64:
        check(f"mul.wide.{type} d, a, b;", f"{type[0]}{2 * bits}", lambda a, b: a * b, a, b)


def test_signed_only_forms():
    a, b = samples("s32", 2)
    check("abs.s32 d, a;", "s32", abs, a)
    check("neg.s32 d, a;", "s32", lambda a: -a, a)
    check("add.sat.s32 d, a, b;", "s32", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1), a, b)
    check("slct.s32.s32 d, a, 5, b;", "s32", lambda a, b: a if b >= 0 else 5, a, b)
    check("mul24.lo.s32 d, a, 3;", "s32", lambda a: ((a + 2**23) % 2**24 - 2**23) * 3, a)


@pytest.mark.parametrize(("name", "reference"), [("add", BINARY["add"]), ("sub", BINARY["sub"])])
def test_carry_chains_make_64_bit_arithmetic(name, reference):
    body = f"""mov.b64 {{%r0, %r1}}, a; mov.b64 {{%r2, %r3}}, b;
        {name}.cc.u32 %r0, %r0, %r2; {name}c.u32 %r1, %r1, %r3; mov.b64 d, {{%r0, %r1}};"""
    check(body, "u64", reference, *samples("u64", 2))


def test_multiply_add_with_carry():
    body = "mad.lo.cc.u32 %r0, a, b, c; madc.hi.u32 %r1, a, b, 0; mov.b64 d, {%r0, %r1};"
    check(body, "u64", lambda a, b, c: a * b + c, *samples("u32", 3))


@pytest.mark.parametrize("type", ["u16", "u32", "s32", "s64"])
def test_shifts_of_any_distance(type):
    (a,) = samples(type, 1)
    distance = (np.arange(len(a)) % 70).astype(np.uint32)
    check(f"shl.b{type[1:]} d, a, b;", type, lambda a, n: a << n, a, distance)
    check(f"shr.{type} d, a, b;", type, lambda a, n: a >> n, a, distance)


def permuted(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selectors >> 4 * position & 15 for position in range(4)]
    return int.from_bytes(bytes(source[n] if n < 8 else source[n - 8] // 128 * 255 for n in nibbles), "little")


def byte_dot(a, b, c):
    return c + sum(x * y for x, y in zip(a.to_bytes(4, "little"), b.to_bytes(4, "little"), strict=True))


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("popc.b32 d, a;", lambda a, b, c: a.bit_count()),
        ("clz.b32 d, a;", lambda a, b, c: 32 - a.bit_length()),
        ("bfind.u32 d, a;", lambda a, b, c: a.bit_length() - 1),
        ("bfind.shiftamt.u32 d, a;", lambda a, b, c: 32 - a.bit_length() if a else -1),
        ("brev.b32 d, a;", lambda a, b, c: int(f"{a:032b}"[::-1], 2)),
        ("not.b32 d, a;", lambda a, b, c: ~a),
        ("cnot.b32 d, a;", lambda a, b, c: a == 0),
        ("lop3.b32 d, a, b, c, 0x1A;", lambda a, b, c: ((a & b) | c) ^ a),
        ("prmt.b32 d, a, b, c;", permuted),
        ("shf.l.wrap.b32 d, a, b, c;", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 d, a, b, c;", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("dp4a.u32.u32 d, a, b, c;", byte_dot),
        ("set.lo.u32.u32 d, a, b;", lambda a, b, c: -(a < b)),
        ("setp.gt.u32 %p0, a, b; setp.lt.and.u32 %p1|%p2, a, c, !%p0; selp.u32 d, 3, 4, %p2;",
         lambda a, b, c: 3 if c <= a <= b else 4),
    ],
)  # fmt: skip
def test_bit_manipulation(body, reference):
    check(body, "u32", reference, *samples("u32", 3))


def test_bit_fields():
    start, length = np.mgrid[0:36:5, 0:36].reshape(2, -1).astype(np.uint32)
    a, b = np.random.default_rng(1).integers(0, 2**32, (2, len(start)), np.uint32)

    def signed_field(a, start, length):
        field = a >> start & (1 << length) - 1
        return field - (field >> length - 1 << length) if length else 0

    def inserted(a, b, start, length):
        mask = (1 << length) - 1 << start
        return b & ~mask | a << start & mask

    check("bfe.u32 d, a, b, c;", "u32", lambda a, start, n: a >> start & (1 << n) - 1, a, start, length)
    check("bfe.s32 d, a, b, c;", "s32", signed_field, a.view(np.int32), start, length)
    check("bfi.b32 d, a, b, c, e;", "u32", inserted, a, b, start, length)
    check("bmsk.clamp.b32 d, a, b;", "u32", lambda start, n: (1 << n) - 1 << start, start, length)
    check("szext.wrap.s32 d, a, b;", "s32", lambda a, n: signed_field(a, 0, n % 32), a.view(np.int32), length)


@pytest.mark.parametrize(
    ("target", "source"), [("s64", "s32"), ("s64", "u32"), ("u8", "s32"), ("s16", "u64"), ("s32", "s8")]
)
def test_conversions(target, source):
    info = np.iinfo(DTYPES[target])
    check(f"cvt.{target}.{source} d, a;", target, lambda a: a, *samples(source, 1))
    check(f"cvt.sat.{target}.{source} d, a;", target, lambda a: min(max(a, info.min), info.max), *samples(source, 1))

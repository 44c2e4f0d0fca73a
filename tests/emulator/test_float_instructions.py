"""Float instructions against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from tests.emulator.snippets import assert_same_floats, compute

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references meet infinities and NaNs

DTYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
SPECIAL = [0.0, -0.0, 1.0, -1.5, 2.5, np.inf, -np.inf, np.nan, 1e-40, -3e38, 65520.0, 2.0**31, -(2.0**31), 2.0**64]


def rounded(exact, type, mode):
    info = finfo(DTYPES[type])
    if exact == 0:
        return 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    result, largest = MODES[mode](exact / unit) * unit, Fraction(float(info.max))
    if abs(result) > largest:
        outward = mode == "rn" or mode == ("rp" if exact > 0 else "rm")
        return (math.inf if outward else float(largest)) * (1 if exact > 0 else -1)
    return float(result)


def numbers(type, seed, spread=6):
    random = np.random.default_rng(seed)
    return (random.normal(size=256) * 2.0 ** random.integers(-spread, spread, 256)).astype(DTYPES[type])


def check(body, type, mode, reference, *inputs):
    exact = [[Fraction(value if isinstance(value, int) else float(value)) for value in x.tolist()] for x in inputs]
    expected = [rounded(reference(*row), type, mode) for row in zip(*exact, strict=True)]
    np.testing.assert_array_equal(compute(body, DTYPES[type], *inputs).astype(np.float64), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("type", ["f32", "f64"])
def test_arithmetic_rounds_as_asked(type, mode):
    spread = 70 if type == "f32" else 40  # float32 overflows and underflows
    a, b, c = (numbers(type, seed, spread) for seed in range(3))
    check(f"add.{mode}.{type} d, a, b;", type, mode, lambda a, b: a + b, a, b)
    check(f"mul.{mode}.{type} d, a, b;", type, mode, lambda a, b: a * b, a, b)
    check(f"div.{mode}.{type} d, a, b;", type, mode, lambda a, b: a / b, a, b)
    check(f"rcp.{mode}.{type} d, a;", type, mode, lambda a: 1 / a, a)
    check(f"fma.{mode}.{type} d, a, b, c;", type, mode, lambda a, b, c: a * b + c, a, b, c)
    check(f"sqrt.{mode}.{type} d, a;", type, mode, lambda a: Fraction(math.isqrt(int(a * 2**600)), 2**300), abs(a))


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_16_bit_arithmetic_alone_and_in_pairs(type):
    a, b, c = (numbers(type, seed) for seed in range(3))
    check(f"sub.{type} d, a, b;", type, "rn", lambda a, b: a - b, a, b)
    check(f"neg.{type} d, a;", type, "rn", lambda a: -a, a)
    check(f"max.{type} d, a, b;", type, "rn", max, a, b)
    check(f"fma.rn.{type} d, a, b, c;", type, "rn", lambda a, b, c: a * b + c, a, b, c)
    pairs = [x.view(np.uint32) for x in (a, b, c)]
    alone = compute(f"fma.rn.{type} d, a, b, c;", np.uint16, a, b, c)
    np.testing.assert_array_equal(compute(f"fma.rn.{type}x2 d, a, b, c;", np.uint32, *pairs).view(np.uint16), alone)
    less = compute(f"set.lt.u32.{type}x2 d, a, b;", np.uint32, *pairs[:2]).view(np.int16)
    np.testing.assert_array_equal(less, -(a < b).astype(int))


@pytest.mark.parametrize("mode", MODES)
def test_conversions_round_as_asked(mode):
    for target, source, spread in [("f32", "f64", 160), ("f16", "f32", 30), ("f16", "f64", 30), ("bf16", "f32", 90)]:
        check(f"cvt.{mode}.{target}.{source} d, a;", target, mode, lambda a: a, numbers(source, 0, spread))
    integers = np.random.default_rng(0).integers(-(2**63), 2**63, 256) >> np.arange(256) % 60
    for target in ("f32", "f64"):
        check(f"cvt.{mode}.{target}.s64 d, a;", target, mode, lambda a: a, integers)
        check(f"cvt.{mode}.{target}.u32 d, a;", target, mode, lambda a: a, integers.astype(np.uint32))


def test_packed_conversion_puts_the_first_source_high():
    a, b = numbers("f32", 0), numbers("f32", 1)
    for type in ("f16", "bf16"):
        packed = compute(f"cvt.rn.{type}x2.f32 d, a, b;", np.uint32, a, b).view(DTYPES[type])
        assert_same_floats(packed, np.stack([b, a], axis=1).ravel().astype(DTYPES[type]))


def test_tf32_rounds_ties_away_from_zero():
    a = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.nan])
    assert_same_floats(compute("cvt.rna.tf32.f32 d, a;", np.float32, a), [1 + 2**-10, -1 - 2**-10, 1, np.nan])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("type", "dtype"), [("s32", np.int32), ("u32", np.uint32), ("s64", np.int64)])
def test_float_to_integer_saturates(type, dtype, mode):
    a, info = np.float32(SPECIAL), np.iinfo(dtype)
    of_nan = info.min if type == "s64" else 0
    expected = [of_nan if math.isnan(x) else MODES[mode](min(max(x, int(info.min)), int(info.max))) for x in a.tolist()]
    assert compute(f"cvt.{mode}i.{type}.f32 d, a;", dtype, a).tolist() == expected


def test_special_values():
    a, b = (grid.ravel() for grid in np.meshgrid(np.float32(SPECIAL), np.float32(SPECIAL)))
    zeros = (a == 0) & (b == 0)
    lowest = np.where(zeros, -(-a - b), np.fmin(a, b))
    assert_same_floats(compute("min.f32 d, a, b;", np.float32, a, b), lowest)
    assert_same_floats(compute("max.NaN.f32 d, a, b;", np.float32, a, b), np.where(zeros, a + b, np.maximum(a, b)))
    assert_same_floats(compute("copysign.f32 d, a, b;", np.float32, a, b), np.copysign(b, a))
    assert_same_floats(compute("cvt.sat.f32.f32 d, a;", np.float32, a), np.nan_to_num(a).clip(0, 1) + 0)
    assert_same_floats(compute("mul.ftz.f32 d, a, 0f3F800000;", np.float32, a), np.where(a == np.float32(1e-40), 0, a))
    for relation, expected in {"lt": a < b, "geu": ~(a < b), "ne": (a < b) | (a > b), "neu": a != b}.items():
        body = f"setp.{relation}.f32 %p0, a, b; selp.u32 d, 1, 0, %p0;"
        np.testing.assert_array_equal(compute(body, np.uint32, a, b), expected)
    finite = compute("testp.finite.f32 %p0, a; selp.u32 d, 1, 0, %p0;", np.uint32, a)
    np.testing.assert_array_equal(finite, np.isfinite(a))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("ex2", np.exp2),
        ("lg2", np.log2),
        ("sin", np.sin),
        ("cos", np.cos),
        ("tanh", np.tanh),
        ("rsqrt", lambda a: 1 / np.sqrt(a)),
    ],
)
def test_approximate_functions(name, reference):
    a = np.float32([*np.linspace(-155, 130, 900), *SPECIAL])
    expected = reference(a.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(compute(f"{name}.approx.f32 d, a;", np.float32, a), expected, rtol=3e-7, atol=2e-45)

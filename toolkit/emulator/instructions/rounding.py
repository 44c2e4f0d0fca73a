"""Float formats and rounding modes. The host rounds to nearest; the other modes are derived."""

from toolkit.emulator.instructions.vectors import Value

DIRECTED = ("rz", "rm", "rp")
SMALLEST_NORMAL = {"f16": 2.0**-14, "f32": 2.0**-126, "f64": 2.0**-1022}


def bits_of(value: Value) -> Value:
    return value.view(f"s{value.bits}")


def from_storage(value: Value, type: str) -> Value:
    """A 16-bit float, or a pair of them, as float32; other types as they are."""
    if type.startswith("bf16"):
        return (value.view("u16").to("u32") << 16).view("f32")
    if type.startswith("f16"):
        return value.view("f16").to("f32")
    return value


def flush_subnormals(value: Value, type: str) -> Value:
    smallest = SMALLEST_NORMAL.get(type.removesuffix("x2"), SMALLEST_NORMAL["f32"])
    return value.replace(value.call("fabs") < smallest, value.like(0).call("copysign", value))


def step(nearest: Value, negative: Value, error: Value, mode: str) -> Value:
    """Move the bits of a result rounded to nearest, given `error`: exact minus nearest."""
    too_small = (error > 0).replace(negative, error < 0)
    too_large = (error < 0).replace(negative, error > 0)
    if mode == "odd":
        return nearest.replace(too_large, nearest - 1) | (too_small | too_large).to(nearest.type)
    inward = {"rz": negative.like(1), "rm": ~negative, "rp": negative}[mode]
    return nearest.replace(too_large & inward, nearest - 1).replace(too_small & ~inward, nearest + 1)


def direct(nearest: Value, error: Value, mode: str) -> Value:
    bits = bits_of(nearest)
    return step(bits, bits < 0, error, mode).view(nearest.type)


def to_storage(value: Value, type: str, mode: str = "rn") -> Value:
    """Round a float32 or float64 to `type`; the 16-bit types come back as their bits."""
    type = type.removesuffix("x2")
    if type == "f64" or type == value.type:
        return value.to(type)
    if value.type == "f64":
        # Rounding to odd first keeps a second rounding, to 16 bits, correct.
        nearest = value.to("f32")
        first_mode = mode if type == "f32" else "odd"
        if first_mode != "rn":
            nearest = direct(nearest, value - nearest.to("f64"), first_mode)
        return to_storage(nearest, type, mode)
    bits = value.view("u32")
    if type == "tf32":
        increment = {"rna": 0x1000, "rz": 0}.get(mode, ((bits >> 13) & 1) + 0xFFF)
        return ((bits + increment) & ~0x1FFF).replace(value.is_nan(), 0x7FFFE000)
    if type == "f16":
        nearest = value.to("f16").view("u16")
    else:
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        nearest = rounded.replace(value.is_nan(), 0x7FFF).to("u16")
    if mode in DIRECTED:
        return step(nearest, bits_of(value) < 0, value - from_storage(nearest, type), mode)
    return nearest


def sum_error(a: Value, b: Value, total: Value) -> Value:
    """a + b - total, exactly (Knuth's two-sum)."""
    b_part = total - a
    return (a - (total - b_part)) + (b - b_part)


def directed_arithmetic(name: str, operands: list[Value], nearest: Value, mode: str, may_overflow: bool) -> Value:
    """The float64 result of `name` in a directed mode, from the one rounded to nearest."""
    a, b = operands[0], operands[1 % len(operands)]
    addends = []
    if name in ("add", "sub"):
        addends = [a, b if name == "add" else -b]
        error = sum_error(addends[0], addends[1], nearest)
    elif name == "mul":
        error = a.call("fma", b, -nearest)
    elif name in ("div", "rcp"):
        remainder = (-nearest).call("fma", b, a if name == "div" else 1.0)
        error = remainder.replace(b < 0, -remainder)
    elif name == "sqrt":
        error = (-nearest).call("fma", nearest, a)
    else:  # Boldo and Muller's error of a fused multiply-add
        product, c = a * b, operands[2]
        addends = [product, c]
        product_error = a.call("fma", b, -product)
        low = c + product_error
        high = product + low
        error = ((high - nearest) + sum_error(product, low, high)) + sum_error(c, product_error, low)
    if may_overflow:
        overflowed = nearest.call("fabs").equals(float("inf")) & ~b.equals(0)
        for operand in operands:
            overflowed &= operand.call("fabs") < float("inf")
        error = error.replace(overflowed, -nearest)
    result = direct(nearest, error, mode)
    if mode == "rm" and addends:  # x - x is -0 when rounding down
        result = result.replace(result.equals(0), -(-addends[0] - addends[1]))
    return result

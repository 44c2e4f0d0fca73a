"""Integer arithmetic, bit manipulation and moves."""

import functools
import operator

from toolkit.emulator.instructions.form import Form, UnsupportedError, instruction
from toolkit.emulator.instructions.vectors import Value, deinterleave, interleave
from toolkit.emulator.layout import WINDOW_BASE
from toolkit.emulator.variables import PARAMETERS, region_start

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def widen(value: Value) -> Value:
    return value.to(f"{value.type[0]}{2 * value.bits}")


def unsigned(value: Value) -> Value:
    return value.view(f"u{value.bits}")


def shift_left(value: Value, amount: Value) -> Value:
    """PTX shifts everything out where LLVM leaves the result undefined."""
    return (value << amount.to(value.type)).replace(amount >= value.bits, 0)


def shift_right(value: Value, amount: Value) -> Value:
    shifted = value >> amount.minimum(value.bits - 1).to(value.type)
    return shifted if value.is_signed else shifted.replace(amount >= value.bits, 0)


def write_sum(form: Form, a: Value, b: Value, subtract: bool = False) -> None:
    """a + b or a - b. Forms that use the carry flag have it as an extra last operand."""
    combine = operator.sub if subtract else operator.add
    if "sat" in form:
        form.write(a.call("ssub.sat" if subtract else "sadd.sat", b))
    elif "cc" in form or form.name.endswith("c"):
        total = combine(widen(unsigned(a)), widen(unsigned(b)))
        if form.name.endswith("c"):
            total = combine(total, form.read(-1, "u32").to(total.type))
        form.write(total.to(a.type))
        if "cc" in form:
            form.write((total >> a.bits).to("u32") & 1, operand=-1)
    else:
        form.write(combine(a, b))


@instruction("add sub addc subc", "sat cc", floating=False)
def add(form: Form) -> None:
    write_sum(form, form.read(1), form.read(2), subtract=form.name.startswith("sub"))


@instruction("mul mad madc mul24 mad24", "lo hi wide cc", floating=False)
def multiply(form: Form) -> None:
    a, b = form.read(1), form.read(2)
    high_shift = a.bits
    if form.name.endswith("24"):
        a, b, high_shift = (a << 8) >> 8, (b << 8) >> 8, 16
    product = a * b if "lo" in form else widen(a) * widen(b)
    if "hi" in form:
        product = (product >> high_shift).to(a.type)
    if form.name.startswith("mul"):
        form.write(product)
    else:
        write_sum(form, product, form.read(3, product.type))


@instruction("div rem", floating=False)
def divide(form: Form) -> None:
    a, b = form.sources()
    # The host traps on x / 0 and on the lowest integer / -1, in inactive lanes too.
    by_zero, by_minus_one = b.equals(0), b.equals(-1)
    divisor = b.replace(by_zero | by_minus_one if a.is_signed else by_zero, 1)
    # Up to 32 bits, the quotient is exact in float64, which has a vector divide.
    quotient = (a.to("f64") / divisor.to("f64")).to(a.type) if a.bits <= 32 else a / divisor
    if a.is_signed:
        quotient = quotient.replace(by_minus_one, -a)
    form.write(quotient.replace(by_zero, -1) if form.name == "div" else a - quotient * b)


@instruction("min max", "relu", floating=False)
def extremum(form: Form) -> None:
    a, b = form.sources()
    result = a.minimum(b) if form.name == "min" else a.maximum(b)
    form.write(result.maximum(0) if "relu" in form else result)


@instruction("abs neg", floating=False)
def sign(form: Form) -> None:
    a = form.read(1)
    form.write(-a if form.name == "neg" else a.maximum(-a))


@instruction("sad")
def sum_of_absolute_difference(form: Form) -> None:
    a, b, c = form.sources()
    form.write(a.maximum(b) - a.minimum(b) + c)


@instruction("dp4a")
def dot_product_of_bytes(form: Form) -> None:
    a, b = (
        form.read(operand, "u32").view(f"{type[0]}8").to("s32")
        for operand, type in zip((1, 2), form.types, strict=True)
    )
    form.write(functools.reduce(operator.add, deinterleave(a * b, 4), form.read(3, "s32")))


@instruction("and or xor not cnot")
def logic(form: Form) -> None:
    read = form.read_mask if form.type == "pred" else form.read
    if form.name == "not":
        form.write(~read(1))
    elif form.name == "cnot":
        form.write(read(1).equals(0).to(f"u{form.type[1:]}"))
    else:
        form.write(LOGIC[form.name](read(1), read(2)))


@instruction("lop3")
def lookup_logic(form: Form) -> None:
    a, b, c, table = form.sources()
    result = a.like(0)
    for row in range(8):
        matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result |= matches & -((table >> row) & 1)
    form.write(result)


@instruction("shl shr")
def shift(form: Form) -> None:
    move = shift_left if form.name == "shl" else shift_right
    form.write(move(form.read(1), form.read(2, "u32")))


@instruction("shf", "l r wrap clamp")
def funnel_shift(form: Form) -> None:
    low, high, amount = form.sources()
    amount = (amount & 31 if "wrap" in form else amount.minimum(32)).to("u64")
    joined = interleave([low, high]).view("u64")
    form.write(((joined << amount) >> 32 if "l" in form else joined >> amount).to("u32"))


@instruction("popc clz brev")
def count_bits(form: Form) -> None:
    a = form.read(1)
    if form.name == "brev":
        form.write(a.call("bitreverse"))
    else:
        count = a.call("ctpop") if form.name == "popc" else a.call("ctlz", flag="false")
        form.write(count.to("u32"))


@instruction("bfind", "shiftamt")
def find_highest_bit(form: Form) -> None:
    a = form.read(1)
    if a.is_signed:
        a = a.replace(a < 0, ~a)
    zeros = a.call("ctlz", flag="false").to("u32")
    position = zeros if "shiftamt" in form else zeros.like(a.bits - 1) - zeros
    form.write(position.replace(a.equals(0), -1))


def low_bits(like: Value, count: Value) -> Value:
    return ~shift_left(unsigned(like).like(-1), count)


@instruction("bfe")
def extract_field(form: Form) -> None:
    a, start, length = form.read(1), form.read(2, "u32") & 255, form.read(3, "u32") & 255
    shifted, keep = shift_right(a, start), low_bits(a, length)
    field = shifted & keep
    if a.is_signed:
        is_negative = (shift_right(shifted, length - 1) & 1).equals(1) & (length > 0)
        field = field.replace(is_negative, field | ~keep)
    form.write(field)


@instruction("bfi")
def insert_field(form: Form) -> None:
    field, into = form.read(1), form.read(2)
    start, length = form.read(3, "u32") & 255, form.read(4, "u32") & 255
    mask = shift_left(low_bits(into, length), start)
    form.write((into & ~mask) | (shift_left(field, start) & mask))


@instruction("bmsk", "clamp wrap")
def bit_mask(form: Form) -> None:
    start, length = (value & 31 if "wrap" in form else value for value in form.sources())
    form.write(shift_left(low_bits(start, length), start))


@instruction("szext", "clamp wrap")
def extend_field(form: Form) -> None:
    a, length = form.read(1), form.read(2, "u32")
    length = length & 31 if "wrap" in form else length.minimum(32)
    unused = length.like(32) - length
    form.write(shift_right(shift_left(a, unused), unused))


@instruction("prmt")
def permute_bytes(form: Form) -> None:
    low, high, selectors = form.sources()
    result = low.like(0)
    for position in range(4):
        selector = selectors >> (4 * position)
        word = low.replace((selector & 4).equals(4), high)
        byte = (word >> ((selector & 3) << 3)) & 255
        byte = byte.replace((selector & 8).equals(8), -(byte >> 7) & 255)
        result |= byte << (8 * position)
    form.write(result)


@instruction("mov")
def move(form: Form) -> None:
    destinations, sources = map(len, form.shape)
    if form.type == "pred":
        form.write(form.read_mask(1))
    elif destinations == sources == 1:
        form.write(form.read(1))
    elif form.type[0] != "b":
        raise UnsupportedError
    else:
        part = f"u{int(form.type[1:]) // max(destinations, sources)}"
        whole = interleave(form.read_all(1, part)) if sources > 1 else form.read(1).view(part)
        form.write_all(deinterleave(whole, destinations))


@instruction("selp")
def select(form: Form) -> None:
    form.write(form.read(2).replace(form.read(3, "pred"), form.read(1)))


@instruction("slct")
def select_by_sign(form: Form) -> None:
    chosen, otherwise = form.read(1, form.types[0]), form.read(2, form.types[0])
    form.write(otherwise.replace(form.read(3) >= 0, chosen))


@instruction("cvta", "to global const param shared(::cta)? local")
def convert_address(form: Form) -> None:
    address = form.read(1)
    if form.choice("shared shared::cta local"):
        address = address - WINDOW_BASE if "to" in form else address + WINDOW_BASE
    elif "param" in form and "to" not in form:  # Triton keeps only 32 bits of a parameter's address
        address = address | region_start(PARAMETERS)
    form.write(address)

"""Dropout masks for vector kernels: the bits of `philox.py`, 64 columns at a time.

A kernel drops elements of one row like this:

    for first in range(0, width, 64):
        bits = keep_bits(key, global_row, first_global_column + first, threshold)
        for lane in range(0, min(64, width - first), simd.lanes(x)):
            value = simd.load_part(x, row_start + first + lane, width - first - lane, 0)
            value = simd.select(bits_to_mask(x, bits >> lane), value * keep_scale, 0)
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from toolkit.simd.types import (
    I16,
    I32,
    I64,
    Mask,
    constant,
    element_address,
    splat,
    vector_like,
)

_BLOCKS = 8  # Philox blocks computed side by side, eight draws each
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _every_block(value: int) -> ir.Constant:
    return constant(I64, [value] * _BLOCKS)


def _emit_draws(
    builder: ir.IRBuilder, seed: ir.Value, call: ir.Value, row: ir.Value, first_block: ir.Value
) -> ir.Value:
    """The 64 16-bit draws of eight consecutive blocks, in column order.

    Each word sits in the low half of a 64-bit lane, where one instruction gives both halves of a
    product. The high halves hold leftovers that nothing reads.
    """

    def high(value: ir.Value) -> ir.Value:
        return builder.lshr(value, _every_block(32))

    def product(word: ir.Value, multiplier: int) -> ir.Value:
        return builder.mul(builder.and_(word, _every_block(0xFFFFFFFF)), _every_block(multiplier))

    seed, call, row, block = (splat(builder, x, _BLOCKS) for x in (seed, call, row, first_block))
    words = [builder.add(block, constant(I64, range(_BLOCKS))), row, high(row), call]
    keys = [seed, high(seed)]
    for _ in range(_ROUNDS):
        first, second = product(words[0], _MULTIPLIERS[0]), product(words[2], _MULTIPLIERS[1])
        words = [
            builder.xor(high(second), builder.xor(words[1], keys[0])),
            second,
            builder.xor(high(first), builder.xor(words[3], keys[1])),
            first,
        ]
        keys = [builder.add(keys[half], _every_block(_KEY_STEPS[half])) for half in range(2)]

    pairs = [
        builder.or_(builder.and_(low, _every_block(0xFFFFFFFF)), builder.shl(up, _every_block(32)))
        for low, up in (words[:2], words[2:])
    ]
    interleaved = [block + half * _BLOCKS for block in range(_BLOCKS) for half in range(2)]
    ordered = builder.shuffle_vector(*pairs, constant(I32, interleaved))
    return builder.bitcast(ordered, ir.VectorType(I16, 64))


@intrinsic
def keep_bits(typing, key, row, column, threshold):
    """An int64 whose bit i is set when dropout keeps global element (row, column + i).

    A column that is not a multiple of 8 costs twice as much.
    """

    def generate(context, builder, signature, arguments):
        memory, row, column, threshold = arguments
        seed, call = (builder.load(element_address(context, builder, key, memory, I64(index))) for index in range(2))
        limit = splat(builder, builder.trunc(threshold, I16), 64)

        def bits_from(block):
            draws = _emit_draws(builder, seed, call, row, block)
            return builder.bitcast(builder.icmp_unsigned(">=", draws, limit), I64)

        block, skipped = builder.lshr(column, I64(3)), builder.and_(column, I64(7))
        aligned, start = bits_from(block), builder.block
        with builder.if_then(builder.icmp_unsigned("!=", skipped, I64(0)), likely=False):
            following = bits_from(builder.add(block, I64(_BLOCKS)))
            following = builder.shl(following, builder.sub(I64(64), skipped))
            shifted = builder.or_(builder.lshr(aligned, skipped), following), builder.block
        bits = builder.phi(I64)
        bits.add_incoming(aligned, start)
        bits.add_incoming(*shifted)
        # Rate 1 has threshold 65536, which no draw reaches and 16 bits do not hold.
        return builder.select(builder.icmp_signed(">", threshold, I64(0xFFFF)), I64(0), bits)

    return types.int64(key, types.int64, types.int64, types.int64), generate


def _any_common_bit(builder: ir.IRBuilder, words: ir.Value, bits: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", builder.and_(words, bits), ir.Constant(words.type, None))


@intrinsic
def bits_to_mask(typing, like, bits):
    """Lane i is set when bit i is."""
    lanes = vector_like(like).lanes

    def generate(context, builder, signature, arguments):
        words = splat(builder, builder.trunc(arguments[1], I32), lanes)
        return _any_common_bit(builder, words, constant(I32, [1 << lane for lane in range(lanes)]))

    return Mask(lanes)(like, types.int64), generate


@intrinsic
def bit_of_each(typing, like, words, index, bit):
    """Lane i is set when this bit of the 32-bit `words[index + i]` is: a mask down a column."""
    lanes = vector_like(like).lanes

    def generate(context, builder, signature, arguments):
        address = element_address(context, builder, words, *arguments[1:3])
        address = builder.bitcast(address, ir.VectorType(I32, lanes).as_pointer())
        chosen = splat(builder, builder.shl(I32(1), builder.trunc(arguments[3], I32)), lanes)
        return _any_common_bit(builder, builder.load(address, align=4), chosen)

    return Mask(lanes)(like, words, types.int64, types.int64), generate

"""Philox4x32-10 (Salmon et al., 2011), in plain Python that both `@cuda.jit` and `@njit` compile.

An element's draw depends on the seed, the call, its global row (the flat index over all axes but the last) and its
global column. Hence it is the same on every device and mesh. One block of 128 bits serves eight columns.
"""

from numpy import uint32, uint64

DRAWS_PER_BLOCK = 8
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def threshold(rate: float) -> int:
    """An element is kept when its 16-bit draw is at least this."""
    return round(rate * 65536)


def philox(seed, call, row, block):
    """Four 32-bit words. Column ``8 * block + i`` draws the low (i even) or high half of word ``i // 2``."""
    shift = uint64(32)
    word0, word1, word2, word3 = uint32(block), uint32(row), uint32(uint64(row) >> shift), uint32(call)
    key0, key1 = uint32(seed), uint32(uint64(seed) >> shift)
    for _ in range(ROUNDS):
        first = uint64(word0) * uint64(MULTIPLIERS[0])
        second = uint64(word2) * uint64(MULTIPLIERS[1])
        word0, word1 = uint32(uint32(second >> shift) ^ word1 ^ key0), uint32(second)
        word2, word3 = uint32(uint32(first >> shift) ^ word3 ^ key1), uint32(first)
        key0, key1 = uint32(key0 + uint32(KEY_STEPS[0])), uint32(key1 + uint32(KEY_STEPS[1]))
    return word0, word1, word2, word3

"""Random bits from Philox4x32-10. They depend on a key and a position alone, and so not on the launch or the mesh."""

from numpy import uint32

from toolkit import philox as generator
from toolkit.kernel.indices import device_function, divmod32

_philox = device_function(generator.philox)
dropout_threshold = generator.threshold


@device_function
def philox(key, row, counter):
    """Four random uint32 for a `key` from `tk.random_key`, a `row` below 2^64 and a `counter` below 2^32."""
    return _philox(key[0], key[1], row, counter)


@device_function
def _kept_pair(word, threshold):
    return uint32(uint32(uint32(word & 0xFFFF) >= threshold) | uint32(uint32(word >> 16) >= threshold) << 1)


@device_function
def dropout_mask(key, row, column, threshold):
    """Bit i says whether dropout keeps global `column` + i of a global `row`, up to the next multiple of 8."""
    block, skipped = divmod32(column, generator.DRAWS_PER_BLOCK)
    word0, word1, word2, word3 = _philox(key[0], key[1], row, block)
    limit = uint32(threshold)
    low = _kept_pair(word0, limit) | _kept_pair(word1, limit) << 2
    return uint32(uint32(low | _kept_pair(word2, limit) << 4 | _kept_pair(word3, limit) << 6) >> skipped)

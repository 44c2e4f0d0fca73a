"""The error record: how a kernel reports a bad value, such as an id out of range, without stopping.

The record is an int64 array on the device: a code, then three numbers for the message. A kernel skips the bad access
and calls `toolkit.kernel.report_error` or `toolkit.simd.jit.report`; the host raises when it next looks.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

RECORD_LENGTH = 4
_kinds: dict[int, tuple[type[Exception], str]] = {}


def error_code(message: str, kind: type[Exception] = ValueError) -> int:
    """Register a message with up to three ``{}`` fields, for `report_error`.

    The code is a hash, so that cached kernels stay valid.
    """
    code = zlib.crc32(message.encode()) >> 1 | 1
    _kinds[code] = (kind, message)
    return code


def to_exception(record: Sequence[int]) -> Exception:
    code, *numbers = map(int, record)
    kind, message = _kinds[code]
    return kind(message.format(*numbers))

"""Whether float32 products may round their operands to TF32.

The setting is read when an op is called and becomes part of its plan. So whatever runs that plan again (a trace, a
graph, `recompute`) and the op's backward compute as the call did, and a call after a change gets another plan.
"""

from __future__ import annotations

from contextvars import ContextVar

from toolkit.core.recording import recorder

EXACT = "highest"
PRECISIONS = (EXACT, "high", "medium")


class _Settings:
    __slots__ = ("float32_matmul_precision",)

    def __init__(self) -> None:
        self.float32_matmul_precision = EXACT


_settings = _Settings()
forward_precision: ContextVar[str | None] = ContextVar("forward_precision", default=None)
"""While an op's backward runs, the precision of its forward. Attention could not rebuild its scores in another."""


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last set; at first, "highest"."""
    if precision := forward_precision.get():
        return precision
    if tracing := recorder.get():
        return tracing.read_setting(_settings, "float32_matmul_precision")
    return _settings.float32_matmul_precision


def set_float32_matmul_precision(precision: str) -> None:
    """With "high", float32 matmul and attention run on tensor cores from sm_80, on operands rounded to TF32.

    TF32 has float32's range and 10 bits of mantissa; sums stay float32. "medium" is the same as "high", and "highest"
    is plain float32, as `cpu` and sm_75 always are. It holds for all threads. An op's backward starts in the precision
    of its forward, and a change made inside it ends with it.
    """
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision: got {precision!r}, wanted 'highest', 'high' or 'medium'")
    if forward_precision.get():
        forward_precision.set(precision)
    elif tracing := recorder.get():
        tracing.write_setting(_settings, "float32_matmul_precision", precision)
    else:
        _settings.float32_matmul_precision = precision

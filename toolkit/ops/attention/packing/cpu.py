from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from toolkit.core.context import Context
from toolkit.devices.arrays import Window, window


def _pairs(wholes: Sequence[Any], parts: Sequence[Any]) -> Iterator[tuple[Window, Window]]:
    for index, part in enumerate(parts):
        if part is not None:
            yield (
                window(wholes[index // 3].reshape(-1), (index % 3 * part.size,), (part.size,)),
                window(part.reshape(-1)),
            )


def pack(ctx: Context, *arrays: Any) -> None:
    for third, part in _pairs(arrays[6:], arrays[:6]):
        ctx.device.copy(third, part)


def unpack(ctx: Context, *arrays: Any) -> None:
    for third, part in _pairs(arrays[:2], arrays[2:]):
        ctx.device.copy(part, third)

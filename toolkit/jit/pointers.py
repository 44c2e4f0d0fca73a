"""`Pointers`: the kernel argument that passes many arrays, within the 4 KB that a kernel's parameters may take."""

from __future__ import annotations

from typing import Any, NamedTuple


class Pointers(NamedTuple):
    """Contiguous arrays of one dtype. The kernel gets a tuple of their addresses, 8 bytes each in place of 56."""

    arrays: tuple[Any, ...]

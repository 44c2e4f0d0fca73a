"""The processor's caches, and the block sizes that follow from them.

Kernels compile the sizes in, and the disk cache's fingerprint covers every constant that a kernel reads. Long sums are
made a block at a time, so processors with other caches may round them differently; one processor always rounds alike.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

KIB = 1024
FIRST_CORE = Path("/sys/devices/system/cpu/cpu0/cache")
"""Linux's. Always the first core's, so that all processes of a machine agree, wherever they run."""


class Caches(NamedTuple):
    """The bytes of data that each level holds for one thread. The defaults serve where the system does not say."""

    first: int = 32 * KIB
    second: int = 1024 * KIB


def read_caches(folder: Path = FIRST_CORE) -> Caches:
    """The second level is divided among the threads that share it."""
    found = {}
    for cache in folder.glob("index*"):
        try:
            level, kind, size, sharers = (
                (cache / name).read_text().strip() for name in ("level", "type", "size", "shared_cpu_map")
            )
            nbytes, threads = int(size.removesuffix("K")) * KIB, int(sharers.replace(",", ""), 16).bit_count()
        except (OSError, ValueError):  # virtual machines and some ARM boards leave files out
            continue
        if kind != "Instruction" and nbytes > 0:
            found[level] = nbytes if level == "1" else nbytes // max(threads, 1)
    return Caches(found.get("1", Caches().first), found.get("2", Caches().second))


class Blocks(NamedTuple):
    """In elements, sized for float32."""

    depth: int
    """Of one pass of a matrix product."""
    strip_rows: int
    """Of the left operand, copied at a time."""
    columns: int
    """Of the right operand, copied at a time."""
    queries: int
    """That share each copy of a tile of keys. Attention's backward holds twice the arrays, and takes half."""


def _fit(wanted: int, multiple: int, least: int, most: int) -> int:
    return min(max(wanted // multiple * multiple, least), most)


def blocks_for_caches(caches: Caches) -> Blocks:
    """Below each lower limit, copies would cost more than misses do; above each upper one there is nothing to gain."""
    # A column of cache lines fills half of the first level. Wider panels stream from the second: cutting AVX-512's
    # depth until its panel fitted the first took 8% longer on Zen 4. A pass is one running sum, so a deeper one
    # would also round more: at 384, some of GPT-2's gradients were further off than rounding its weights explains.
    depth = _fit(caches.first // 2 // 64, 64, 128, 256)
    rows_in_second = caches.second // (4 * depth)
    return Blocks(
        depth=depth,
        strip_rows=_fit(rows_in_second // 4, 48, 48, 96),  # it is read for every panel, while those pass through
        columns=_fit(rows_in_second, 64, 512, 2048),
        queries=_fit(caches.second // (4 * KIB), 128, 128, 256),  # up to 2 KiB a query, in half of the second level
    )


BLOCKS = blocks_for_caches(read_caches())

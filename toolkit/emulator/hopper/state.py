"""The memory in which a worker keeps its block's mbarriers, and its copies and products in flight."""

import numpy as np

from toolkit.emulator import native
from toolkit.emulator.hopper import layout
from toolkit.emulator.hopper.tables import Tables
from toolkit.emulator.layout import LANES, MAX_WARPS, SLOT_BYTES
from toolkit.jit.limits import round_up


class HopperState:
    def __init__(self, tables: Tables, warps: int, shared: int) -> None:
        self.run = native.runtime_function("hopper.dispatch", "run", "Hopper instructions")
        self.tables, self.arrays = tables, [np.zeros(1, layout.HOPPER)]
        self.address, self.record = self.arrays[0].ctypes.data, self.arrays[0][0]
        self.warps = np.zeros(warps, layout.WARP_STATE)
        sums = warps * layout.MAX_ACCUMULATORS * layout.ACCUMULATOR_BYTES if tables.watched.size else 0
        self.set(
            steps=tables.steps.ctypes.data,
            watches=tables.watches.ctypes.data,
            watched=tables.watched.ctypes.data,
            watched_count=tables.watched.size,
            launch_registers=tables.launch_registers,
            shared=shared,
            warps=self.warps.ctypes.data,
            threads=warps * LANES,
            sums=self.allocate(sums),
            staging=self.allocate(layout.STAGING_BYTES),
            loads=self.allocate(layout.MAX_COPIES * layout.COPY.itemsize),
            stores=self.allocate(layout.MAX_COPIES * layout.COPY.itemsize),
        )

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self.record[name] = value

    def allocate(self, size: int, is_zero: bool = False) -> int:
        """Most of it is never touched, and so costs nothing."""
        self.arrays.append((np.zeros if is_zero else np.empty)(size + SLOT_BYTES, np.uint8))
        return round_up(self.arrays[-1].ctypes.data, SLOT_BYTES)

    def add_sanitizer(self, sanitizer: np.ndarray, shared_shadow: np.ndarray) -> None:
        threads, granules = len(self.warps) * LANES, len(shared_shadow)
        clock_bytes = round_up(4 * (2 * threads + layout.MBARRIER_ENTRIES + layout.MAX_MBARRIERS), SLOT_BYTES)
        clocks = MAX_WARPS + threads + layout.MBARRIER_CLOCKS + 2 * layout.MAX_MBARRIERS
        sanitizer["observe"] = native.runtime_function("hopper.sanitizer", "observe", "Hopper checks")
        sanitizer["clocks"], sanitizer["clock_bytes"] = self.allocate(clocks * clock_bytes), clock_bytes
        slots = int(self.tables.watched.max(initial=0)) // SLOT_BYTES + 1
        self.set(
            shadows=shared_shadow.ctypes.data,
            granule_count=granules,
            granules=self.allocate(granules * layout.GRANULE.itemsize, is_zero=True),
            reads=self.allocate(layout.READERS * granules * layout.READ.itemsize),
            written_at=self.allocate(4 * MAX_WARPS * slots, is_zero=True),
        )

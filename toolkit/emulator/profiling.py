"""What launches did, by kernel and by source line. The counts are a model of the hardware, not timings."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import linecache
import os
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from toolkit.display import Displayable
from toolkit.emulator.layout import LANES, TOTALS, Access
from toolkit.emulator.program import Program
from toolkit.jit import compiler, limits
from toolkit.jit.limits import Architecture, Dim3
from toolkit.jit.sites import SourceLine, own_lines

SECTOR_BYTES = 32
WIDE_BYTES = 16
LINES_SHOWN = 12


@dataclass(frozen=True)
class Counts:
    """Totals over some warp instructions. A ratio with nothing to measure is 1."""

    instructions: int = 0
    active_lanes: int = 0
    flops: int = 0
    global_bytes: int = 0  # read and written; lanes of one instruction that share an address count once
    wide_bytes: int = 0  # the global bytes moved by accesses of 128 bits or more
    sectors: int = 0
    shared_wavefronts: int = 0
    ideal_wavefronts: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def lane_use(self) -> float:
        return _ratio(self.active_lanes, LANES * self.instructions)

    @property
    def wide_share(self) -> float:
        return _ratio(self.wide_bytes, self.global_bytes)

    @property
    def sector_bytes(self) -> int:
        """The global traffic if no cache helps: each instruction moves every sector that it touches."""
        return SECTOR_BYTES * self.sectors

    @property
    def bank_conflicts(self) -> int:
        return self.shared_wavefronts - self.ideal_wavefronts

    @property
    def wavefront_ratio(self) -> float:
        return _ratio(self.shared_wavefronts, self.ideal_wavefronts)


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 1.0


@functools.lru_cache(maxsize=256)
def _source_lines(program: Program) -> tuple[list[SourceLine], np.ndarray]:
    """The program's distinct lines, and each op's position among them."""
    of_site = {site: own_lines(site)[0] for site in {instruction.site for instruction in program.instructions}}
    positions = {line: position for position, line in enumerate(sorted(set(of_site.values())))}
    return list(positions), np.array([positions[of_site[each.site]] for each in program.instructions])


def count_by_line(program: Program, counters: np.ndarray) -> tuple[list[SourceLine], np.ndarray]:
    """Rows with the fields of `Counts`, from rows with those of `layout.COUNTERS`."""
    executions, lanes, global_bytes, sectors, wavefronts, ideal = counters[:, :TOTALS].T
    counted, wide = program.is_counted, program.ops["size"] >= WIDE_BYTES
    by_op = [executions * counted, lanes * counted, lanes * program.flops, global_bytes, global_bytes * wide]
    lines, positions = _source_lines(program)
    table = np.zeros((len(lines), len(by_op) + 3), np.int64)
    np.add.at(table, positions, np.stack([*by_op, sectors, wavefronts, ideal], axis=1))
    return lines, table


def first_accesses(program: Program, counters: np.ndarray) -> np.ndarray:
    """For each op that reached global or shared memory: its line's position, size and kind, and its first access."""
    ops = np.flatnonzero(counters[:, TOTALS] | counters[:, TOTALS + 1])
    described = [_source_lines(program)[1][ops], program.ops["size"][ops], program.ops["access"][ops]]
    return np.column_stack([*described, counters[ops, TOTALS:]])


class WarpAccess(NamedTuple):
    """One instruction's access, by the first warp that ran it."""

    line: SourceLine
    is_shared: bool
    is_write: bool
    size: int
    addresses: dict[int, int]  # by lane


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch. `kernel` and `argtypes` are None if it was given as PTX."""

    name: str
    kernel: Any = field(repr=False)
    argtypes: tuple[Any, ...] | None = field(repr=False)
    ptx: str = field(repr=False)
    grid: Dim3
    block: Dim3
    shared_bytes: int  # dynamic
    compute_capability: Architecture
    _source_lines: list[SourceLine] = field(repr=False)
    _table: np.ndarray = field(repr=False)
    _accesses: np.ndarray = field(repr=False)

    @property
    def accesses(self) -> list[WarpAccess]:
        found = []
        for position, size, kind, global_lanes, shared_lanes, *addresses in self._accesses.tolist():
            lanes = {lane: addresses[lane] for lane in range(LANES) if (shared_lanes or global_lanes) >> lane & 1}
            found.append(WarpAccess(self._source_lines[position], bool(shared_lanes), kind != Access.READ, size, lanes))
        return found

    @property
    def counts(self) -> Counts:
        return Counts(*self._table.sum(axis=0).tolist())

    @property
    def lines(self) -> dict[SourceLine, Counts]:
        rows = zip(self._source_lines, self._table.tolist(), strict=True)
        return {line: Counts(*row) for line, row in rows if any(row)}

    @functools.cached_property
    def assembly(self) -> compiler.Assembly:
        """Registers, spills, stack and static shared memory, from NVIDIA's assembler."""
        return compiler.assemble(self.ptx, self.compute_capability)

    @property
    def occupancy(self) -> float:
        threads = self.block[0] * self.block[1] * self.block[2]
        shared_bytes = self.assembly.shared_bytes + self.shared_bytes
        return limits.occupancy(threads, self.assembly.registers, shared_bytes, self.compute_capability)


class Profile(Displayable):
    """The launches that were counted. Print it for a table by kernel and by source line."""

    def __init__(self, launches: Iterable[Launch] = ()) -> None:
        self.launches = list(launches)

    @property
    def counts(self) -> Counts:
        return sum((launch.counts for launch in self.launches), Counts())

    @property
    def kernels(self) -> dict[str, Profile]:
        """A profile for each kernel name."""
        kernels: dict[str, Profile] = {}
        for launch in self.launches:
            kernels.setdefault(launch.name, Profile()).launches.append(launch)
        return kernels

    @property
    def lines(self) -> dict[SourceLine, Counts]:
        """Counts by (file, line)."""
        lines: dict[SourceLine, Counts] = {}
        for launch in self.launches:
            for line, counts in launch.lines.items():
                lines[line] = lines.get(line, Counts()) + counts
        return dict(sorted(lines.items()))

    def _tables(self) -> tuple[list[list[str]], list[list[str]]]:
        """By kernel and by source line, each under its headings."""
        kernels = [
            [name, f"{len(kernel.launches):,}", *_cells(kernel.counts), *_resources(kernel.launches)]
            for name, kernel in self.kernels.items()
        ]
        lines = self.lines
        costliest = sorted(lines, key=lambda line: -_cost(lines[line]))[:LINES_SHOWN]
        line_rows = [
            [os.path.basename(str(line)), *_cells(lines[line]), linecache.getline(*line).strip()]
            for line in sorted(costliest)
        ]
        heading = "line" if len(lines) <= LINES_SHOWN else f"line (top {LINES_SHOWN} of {len(lines)})"
        return (
            [["kernel", "launches", *COLUMNS, "registers", "spills", "shared", "occupancy"], *kernels],
            [[heading, *COLUMNS, "source"], *line_rows],
        )

    def __repr__(self) -> str:
        if not self.launches:
            return "Profile of no launches: only the emulator's are counted, so make the tensors with device='emulator'"
        kernels, lines = self._tables()
        return f"{_table(kernels)}\n\n{_table(lines, left_aligned=(0, len(COLUMNS) + 1))}"


COLUMNS = ("instructions", "lane use", "FLOPs", "global bytes", "128-bit", "sectors", "wavefronts", "conflicts")


def _cost(counts: Counts) -> int:
    return counts.instructions + counts.sectors + counts.shared_wavefronts


def _cells(counts: Counts) -> list[str]:
    return [
        f"{counts.instructions:,}",
        f"{counts.lane_use:.0%}",
        f"{counts.flops:,}",
        f"{counts.global_bytes:,}",
        f"{counts.wide_share:.0%}" if counts.global_bytes else "-",
        f"{counts.sectors:,}",
        f"{counts.shared_wavefronts:,}",
        f"{counts.bank_conflicts:,}",
    ]


def _resources(launches: list[Launch]) -> list[str]:
    """Those of the launch that ran the most instructions; dashes if the assembler is absent or refuses it."""
    launch = max(launches, key=lambda launch: launch.counts.instructions)
    try:
        assembly = launch.assembly
    except (ImportError, RuntimeError):
        return ["-"] * 4
    shared_bytes = assembly.shared_bytes + launch.shared_bytes
    return [str(assembly.registers), str(assembly.spills), f"{shared_bytes:,}", f"{launch.occupancy:.0%}"]


def _table(rows: list[list[str]], left_aligned: tuple[int, ...] = (0,)) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[column]) if column in left_aligned else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


# The open `profile` blocks of this thread, each with whether it sanitizes.
open_profiles: contextvars.ContextVar[tuple[tuple[Profile, bool], ...]] = contextvars.ContextVar("profiles", default=())


@contextlib.contextmanager
def profile(sanitize: bool = True) -> Iterator[Profile]:
    """Count every launch that this thread makes inside the block, and unless told not to, sanitize it."""
    result = Profile()
    open_profiles.set((*open_profiles.get(), (result, sanitize)))
    try:
        yield result
    finally:
        open_profiles.set(tuple(entry for entry in open_profiles.get() if entry[0] is not result))

"""One warp's accesses, over the sectors of global memory and the banks of shared memory."""

from __future__ import annotations

import linecache
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toolkit.emulator.layout import LANES
from toolkit.emulator.profiling import SECTOR_BYTES, Profile, WarpAccess
from toolkit.viz.canvas import Box, Canvas
from toolkit.viz.profiles import check_profile
from toolkit.viz.style import DROPPED, INK, LIGHT_SLATE, LINE, MUTED, PAPER, RED, SLATE, SMALL, TINY, counted, shortened

PITCH, BANKS, WORD = 18, 32, 4
WIDTH = PITCH * LANES


def accesses(profile: Profile, line: int | str | None = None, *, ax: Axes | None = None) -> Figure:
    """Where the lanes of a warp read or write in one instruction, the first time that it runs.

    It shows the worst global access and the worst shared one of a source `line`, which is given by its number or by
    some of its text. By default they come from the lines with the most traffic of each kind.
    """
    found = [each for launch in check_profile(profile).launches for each in launch.accesses if _is_on(each, line)]
    if not found:
        raise ValueError(f"line: got {line!r}, wanted the number or some text of a line that accesses memory")
    canvas, y, keys, counts = Canvas(ax), 0.0, [], profile.lines
    if in_global := [each for each in found if not each.is_shared]:
        worst = max(in_global, key=lambda each: (counts[each.line].sectors, len(_sectors(each))))
        _draw_sectors(canvas, worst, y)
        y = canvas.bottom + 26
        keys += [({"fill": SLATE}, "bytes asked for")]
    if in_shared := [each for each in found if each.is_shared]:
        worst = max(in_shared, key=lambda each: (counts[each.line].shared_wavefronts, _conflicts(each)))
        _draw_banks(canvas, worst, y)
        keys += [({"fill": LIGHT_SLATE}, "a word, with the lane that asks (+: and others)")]
    canvas.legend([*keys, (DROPPED, "waste: bytes moved for nothing, or a further pass")])
    return canvas.finish("One warp, one instruction")


def _is_on(access: WarpAccess, line: int | str | None) -> bool:
    return line in linecache.getline(*access.line) if isinstance(line, str) else line in (None, access.line.line)


def _bytes(access: WarpAccess) -> int:
    return len(set(access.addresses.values())) * access.size


def _sectors(access: WarpAccess) -> list[int]:
    return sorted({address // SECTOR_BYTES for address in access.addresses.values()})


def _passes(access: WarpAccess) -> list[list[dict[int, list[int]]]]:
    """For each group of lanes that is served together, its wavefronts: the lanes that each bank serves."""
    groups: dict[int, dict[int, list[int]]] = {}
    for lane, address in access.addresses.items():
        for word in range(address // WORD, -(-(address + access.size) // WORD)):
            groups.setdefault(lane * access.size // (BANKS * WORD), {}).setdefault(word, []).append(lane)
    passes = []
    for words in groups.values():
        fronts: dict[int, dict[int, list[int]]] = {}
        queued: Counter[int] = Counter()
        for word, lanes in words.items():
            fronts.setdefault(queued[word % BANKS], {})[word % BANKS] = lanes
            queued[word % BANKS] += 1
        passes.append(list(fronts.values()))
    return passes


def _conflicts(access: WarpAccess) -> int:
    return sum(len(fronts) - 1 for fronts in _passes(access))


def _draw_heading(canvas: Canvas, access: WarpAccess, y: float, verdict: str) -> float:
    verb = ("write" if access.is_write else "read") + "s" * (len(access.addresses) == 1)
    space = "Shared" if access.is_shared else "Global"
    heading = f"{space} memory: {counted(len(access.addresses), 'lane')} {verb} {access.size} bytes each, {verdict}"
    canvas.text(0, y, heading, bold=True)
    source = f"{access.line.line}  {linecache.getline(*access.line).strip()}"
    return canvas.text(0, y + 14, shortened(source, 110), SMALL, color=MUTED, mono=True).bottom + 8


def _draw_sectors(canvas: Canvas, access: WarpAccess, y: float) -> None:
    sectors = _sectors(access)
    used = _bytes(access) / (len(sectors) * SECTOR_BYTES)
    y = _draw_heading(canvas, access, y, f"in {counted(len(sectors), 'sector')}, of which {used:.0%} is used")
    pitch = WIDTH / max(len(sectors), 4)
    boxes = {sector: Box(place * pitch, y + 56, pitch - 3, 18) for place, sector in enumerate(sectors)}
    for sector, box in boxes.items():
        canvas.box(box, **DROPPED, gid="sector")
        canvas.label(box._replace(y=box.bottom + 2, height=10), f"{sector - sectors[0]}", TINY, MUTED)
    for lane in range(LANES):
        chip = canvas.box(Box(lane * PITCH, y, PITCH - 2, 13), LIGHT_SLATE if lane in access.addresses else PAPER)
        canvas.label(chip, str(lane), TINY, INK if lane in access.addresses else MUTED)
        if lane in access.addresses:
            sector, byte = divmod(access.addresses[lane], SECTOR_BYTES)
            part = boxes[sector].part(byte / SECTOR_BYTES, 0, access.size / SECTOR_BYTES, 1)
            canvas.box(part, SLATE, "white" if part.width > 6 else SLATE, gid="asked")
            canvas.curve((chip.centre[0], chip.bottom), (part.centre[0], part.y), SLATE, 0.7, down=True)
    for middle, name in ((6.5, "lane"), (65, f"{SECTOR_BYTES} bytes"), (81, "sector")):
        canvas.text(-6, y + middle, name, SMALL, "right", MUTED)


def _draw_banks(canvas: Canvas, access: WarpAccess, y: float) -> None:
    fronts = [(turn, front) for group in _passes(access) for turn, front in enumerate(group)]
    conflicts = _conflicts(access)
    verdict = f"in {counted(len(fronts), 'pass', 'passes')}: {counted(conflicts, 'bank conflict')}"
    y = _draw_heading(canvas, access, y, verdict)
    canvas.text(-6, y + 5, "bank", SMALL, "right", MUTED)
    height = 14 if len(fronts) <= 8 else 9
    for bank in range(BANKS):
        canvas.text((bank + 0.5) * PITCH - 1, y + 5, str(bank), TINY, "center", MUTED)
        canvas.box(Box(bank * PITCH, y + 12, PITCH - 2, height * len(fronts)), "white", LINE, 0.4)
    for row, (turn, front) in enumerate(fronts):
        canvas.text(-6, y + 12 + (row + 0.5) * height, f"pass {row + 1}", TINY, "right", RED if turn else MUTED)
        for bank, lanes in front.items():
            cell = Box(bank * PITCH, y + 12 + row * height, PITCH - 2, height)
            canvas.box(cell, **(DROPPED if turn else {"fill": LIGHT_SLATE}), gid="conflict" if turn else "served")
            canvas.label(cell, f"{lanes[0]}{'+' * (len(lanes) > 1)}", TINY)

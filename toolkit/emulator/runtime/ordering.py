"""Which of a block's accesses are sure to precede which: barriers, warp barriers, fences and cp.async waits.

The clock goes up at each barrier of either kind, and each access is stamped with it.
"""

from toolkit.emulator.layout import ALL_LANES, COPY_GROUPS, LANES
from toolkit.emulator.runtime.primitives import Op, Sanitizer, Warp, load32, lowest_lane, native

LANE_SHIFT = 5


@native
def note_barrier(sanitizer: Sanitizer) -> None:
    sanitizer.clock += 1
    sanitizer.barrier_clock = sanitizer.clock


@native
def note_new_block(sanitizer: Sanitizer, threads: int) -> None:
    sanitizer.block_clock = sanitizer.clock
    note_barrier(sanitizer)
    for thread in range(threads):
        sanitizer.committed[thread] = sanitizer.awaited[thread] = 0
        sanitizer.astray[thread >> LANE_SHIFT] = 0


@native
def note_meeting(sanitizer: Sanitizer, first_thread: int, lanes: int, members: int) -> None:
    """`lanes` have met `members`, and through them whoever those had met."""
    for other in range(LANES):
        met, rest = sanitizer.clock, 0
        if not members >> other & 1:
            met, rest = 0, members
        while rest:
            met = max(met, sanitizer.lanes_met[first_thread + lowest_lane(rest), other])
            rest &= rest - 1
        rest = lanes
        while rest:
            sanitizer.lanes_met[first_thread + lowest_lane(rest), other] = met
            rest &= rest - 1


@native
def note_warp_barrier(sanitizer: Sanitizer, warp: Warp, op: Op, lanes: int) -> None:
    sanitizer.clock += 1
    while lanes:
        members = load32(warp.registers + op.members + 4 * lowest_lane(lanes))
        if members == ALL_LANES:
            sanitizer.warp_met[warp.first_thread >> LANE_SHIFT] = sanitizer.clock
            return
        together = lanes & (members | lanes & -lanes)
        note_meeting(sanitizer, warp.first_thread, together, members)
        lanes &= ~together


@native
def note_fence(sanitizer: Sanitizer, warp: Warp) -> None:
    sanitizer.fenced[warp.first_thread >> LANE_SHIFT] = sanitizer.clock


@native
def note_commit(sanitizer: Sanitizer, warp: Warp, lanes: int) -> None:
    for lane in range(LANES):
        sanitizer.committed[warp.first_thread + lane] += lanes >> lane & 1


@native
def note_wait(sanitizer: Sanitizer, warp: Warp, lanes: int, groups_left: int) -> None:
    for lane in range(LANES):
        thread = warp.first_thread + lane
        while lanes >> lane & 1 and sanitizer.awaited[thread] < sanitizer.committed[thread] - groups_left:
            sanitizer.awaited[thread] += 1
            sanitizer.awaited_clock[thread, sanitizer.awaited[thread] % COPY_GROUPS] = sanitizer.clock

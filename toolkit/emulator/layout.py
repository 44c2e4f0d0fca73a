"""The records that Python, the instruction handlers and the runtime share.

A kernel never sees a host address. Its addresses name a *region* (an array argument, a shared or
local array, a constant) in their high bits, so an overrun cannot land in a neighbouring array.
"""

from enum import IntEnum

import numpy as np

LANES = 32
ALL_LANES = 0xFFFFFFFF
MAX_WARPS = 32
MAX_OPERANDS = 16
MAX_ACCESS_BYTES = 32
BARRIERS = 16
NONE = -1

REGION_SHIFT = 44  # a global address is (region << 44) + REGION_MIDDLE + offset
REGION_MIDDLE = 1 << 43
WINDOW_SHIFT = 20  # a shared or local address is (region << 20) + WINDOW_MIDDLE + offset
WINDOW_BASE = 1 << 36  # added to a shared or local address to make it generic
WINDOW_MIDDLE = 1 << 18
WINDOW_REGIONS = 2048

# Registers that the runtime fills, at the start of each warp's register file.
SLOT_BYTES = 4 * LANES
SMALLEST_SLOT = 64  # a cache line
LAUNCH_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"),
    "%warpid",
    "%dynamic_smem_size",
)
TID, CTAID, NTID, NCTAID, WARPID, DYNAMIC_SHARED_SIZE = 0, 3, 6, 9, 12, 13


class Kind(IntEnum):
    """What the scheduler does with an op."""

    COMPUTE = 0
    MEMORY = 1
    BRANCH = 2
    POLL = 3  # the jump back of a loop that may be waiting for another thread
    EXIT = 4
    TRAP = 5
    BARRIER = 6
    BARRIER_ARRIVE = 7
    WARP_BARRIER = 8
    COMMIT_COPIES = 9
    WAIT_COPIES = 10
    PRINT = 11
    HOPPER = 12  # `runtime/hopper` runs it


class Access(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2
    ASYNC_WRITE = 3


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    CONSTANT = 3
    GENERIC = 4


class Status(IntEnum):
    OK = 0
    PAUSED = 1
    PRINTING = 2
    OUT_OF_BOUNDS = 3
    MISALIGNED = 4
    READ_ONLY = 5
    TRAPPED = 6
    WARP_DEADLOCK = 7
    BARRIER_DEADLOCK = 8
    BARRIER_MISSED = 9
    THREAD_RACE = 10
    BLOCK_RACE = 11
    UNWRITTEN = 12
    COPY_NOT_AWAITED = 13
    NOT_A_MEMBER = 14
    UNDEFINED_VALUE = 15
    UNDEFINED_ADDRESS = 16
    UNDEFINED_CONDITION = 17
    WAITING = 18  # the op has run, and its lanes give the others a turn
    BLOCKED = 19  # the same, but it must run again
    ENDLESS_WAIT = 20
    HOPPER_FAULT = 21


class Event(IntEnum):
    """Why the scheduler calls `runtime/hopper`."""

    OP = 0
    BLOCK_STARTS = 1
    BLOCK_ENDS = 2
    LANES_MEET = 3  # at a barrier of either kind
    BARRIER_OPENS = 4
    BEFORE_OP = 5  # one that `is_observed`


class Absence(IntEnum):
    """Why a shuffle's source lane has no value to give."""

    NO_THREAD = 1
    OUTSIDE_MASK = 2
    EXITED = 3
    OTHER_MASK = 4


class Rule(IntEnum):
    """Which of its sources an op's result depends on."""

    LANEWISE = 0  # all, in the same lane
    SELECT = 1  # the predicate, and the one that it picks
    AND = 2  # neither, if one is zero
    OR = 3  # neither, if one is true
    SHUFFLE = 4
    WARP_WIDE = 5  # all, in every member lane


def record(**fields: object) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# Register operands are byte offsets into the warp's register file.
OP = record(
    handler="i8",
    kind="i1",
    access="i1",
    space="i1",
    wide="i1",  # the address register has 64 bits
    guard="i4",
    guard_flip="i4",  # all ones if the guard is negated
    run="i4",  # how many ops from this one on are plain arithmetic, with no guard and no members
    members="i4",  # the register that names the lanes which must arrive together
    operands=("i4", MAX_OPERANDS),
    is_observed="i1",  # Hopper's sanitizer sees it first
    is_named="i1",  # a barrier for a given number of threads
    offset="i8",
    base="i4",
    size="i4",
    lanes="i4",  # the lanes that supply an address
    source_size="i4",  # the register with the bytes that a cp.async reads
    target="i4",
    volatile="i1",  # the program orders this access by its own means, so it cannot race
    idempotent="i1",  # an atomic that is harmless to repeat, such as a maximum, or a read that comes before one
    exchanges="i1",  # an atomic that needs no earlier value
    fences="i1",
)

REGION = record(
    start="i8",
    size="i8",
    host="i8",
    thread_stride="i8",  # each thread has its own copy of a local array
    space="i8",
    writable="i8",
    shadow="i8",
)

WARP = record(
    registers="i8",
    first_thread="i8",
    present="i8",
    alive="i8",
    at_barrier="i8",
    stalled="i8",  # waiting for the other members of a warp-wide instruction
    resting="i8",  # polling for long enough that other lanes get a turn
    barrier="i8",
    polls="i8",
    pcs=("i4", LANES),
)

COUNTERS = record(
    executions="i8",
    lanes="i8",
    global_bytes="i8",
    sectors="i8",
    wavefronts="i8",
    ideal_wavefronts="i8",
    # The op's first access to global or shared memory, which pictures are drawn from.
    first_global_lanes="i8",
    first_shared_lanes="i8",
    first_addresses=("i8", LANES),
)
TOTALS = COUNTERS.names.index("first_global_lanes")  # type: ignore[union-attr]

# One host thread's state. Fields that Python sets come first, in the order it packs them.
MACHINE = record(
    ops="i8",
    op_count="i8",
    regions="i8",
    region_count="i8",
    parameters="i8",
    next_block="i8",
    constants="i8",
    constant_bytes="i8",
    registers="i8",
    register_bytes="i8",
    counters="i8",
    sanitizer="i8",
    hopper="i8",  # a `hopper.layout.HOPPER`, or 0 if the kernel needs none
    run_hopper="i8",
    dynamic_shared="i8",
    grid=("i8", 3),
    block=("i8", 3),
    fuel="i8",
    warp_count="i8",
    block_index="i8",
    block_is_running="i8",
    current_warp="i8",
    someone_polls="i8",
    idle_rounds="i8",  # in which warps have done nothing but wait
    votes="i8",
    voters="i8",
    vote_result=("i4", 2),  # how many threads voted true at the last barrier, and how many voted
    arrivals=("i8", BARRIERS),
    expected=("i8", BARRIERS),  # 0 stands for every thread that has not exited
    barrier_pc="i8",
    stop_pc="i8",
    stop_thread="i8",
    stop_lanes="i8",
    stop_address="i8",
    other_pc="i8",
    other_thread="i8",
    other_block="i8",
    stop_mark="i8",
    has_marks="i8",  # a shuffle has fetched an undefined value
    contiguous="i8",  # the host address of lane 0 if the lanes access one run of bytes, else 0
    hosts=("i8", LANES),
    addresses=("i8", LANES),
    distinct=("i8", LANES),
    bank_load=("i8", 32),
    staging=("u1", LANES * MAX_ACCESS_BYTES),
    spare=("u1", LANES * MAX_ACCESS_BYTES),
    zeros=("u1", MAX_ACCESS_BYTES),
    warps=(WARP, MAX_WARPS),
)

COPY_GROUPS = 16  # how many finished cp.async groups of a thread the sanitizer remembers

SANITIZER = record(
    check_access="i8",  # the addresses of those two functions
    check_lanes="i8",
    shared_granule="i8",  # log2 of its bytes
    global_granule="i8",
    has_locks="i8",  # the kernel combines fences with atomics or volatile accesses, which may order its blocks
    clock="i8",
    block_clock="i8",  # its value just before this block started
    barrier_clock="i8",
    warp_met=("i8", MAX_WARPS),
    lanes_met=("i8", (MAX_WARPS * LANES, LANES)),
    fenced=("i8", MAX_WARPS),
    committed=("i8", MAX_WARPS * LANES),
    awaited=("i8", MAX_WARPS * LANES),
    awaited_clock=("i8", (MAX_WARPS * LANES, COPY_GROUPS)),
    # Vector clocks, in a kernel with mbarriers or named barriers: see `runtime/hopper/clocks.py`.
    observe="i8",
    clocks="i8",
    clock_bytes="i8",
    apart=("i8", MAX_WARPS),
    # The rest follows undefined values, in a kernel that has shuffles.
    flows="i8",
    register_marks="i8",
    memory_marks="i8",
    mark_granule="i8",
    block_memory="i8",  # the host address of shared memory, which local memory follows
    block_memory_bytes="i8",
    new_marks=("i8", LANES),
    astray=("i8", MAX_WARPS),
    astray_first=("i4", MAX_WARPS * LANES),
    astray_end=("i4", MAX_WARPS * LANES),
    astray_mark=("i8", MAX_WARPS * LANES),
)

# The last write and reads of a granule. Clocks count from the block's start, and blocks from 1: 0 means "never".
SHADOW = record(
    write_block="i4",  # negated if it has made only atomic updates
    read_block="i4",
    write_clock="u4",
    read_clock="u4",
    read_lanes="u4",  # of the reader's warp
    write_pc="i4",
    read_pc="i4",
    later_read_pc="i4",  # of the last lane to join the reader
    copy_group="i4",  # the cp.async group of the write, counted from 1; 0 for other writes
    writer="i2",
    reader="i2",
)

# How an op passes undefined values on. `sources` and `results` have a bit for each of its operands.
DATAFLOW = record(rule="i1", width="i1", is_guarded="i1", sources="u2", results="u2")

# A mark packs the shuffle's pc, the thread that ran it, the source lane and an Absence.
MARK_SHIFTS = (18, 8, 3)
MARKS = record(lanes="i8", origins=("i8", LANES))  # of one register


def offset_of(dtype: np.dtype, name: str) -> int:
    assert dtype.fields is not None
    return int(dtype.fields[name][1])

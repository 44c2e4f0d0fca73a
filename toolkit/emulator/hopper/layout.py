"""The records that Python and `runtime/hopper` share."""

from enum import IntEnum

from toolkit.emulator.layout import BARRIERS, MAX_WARPS, SLOT_BYTES, record

CHUNK = 16  # bytes: the unit of swizzles, and of every asynchronous access
GROUP_WARPS = 4
WARPGROUPS = MAX_WARPS // GROUP_WARPS
MAX_RANK = 5
MAX_MBARRIERS = 256
MAX_COPIES = 4096  # in flight, each way
MAX_ACCUMULATORS = 32  # in flight, a warp
MAX_SUMS = 128  # the registers of an accumulator
QUEUE = 64  # the products, and the groups of them, that a warp remembers
ACCUMULATOR_BYTES = MAX_SUMS * SLOT_BYTES

# A core matrix is 8 rows of a chunk each. A warp's share of a product has 4 of A, and 2 of B for every 8 columns.
CORE_BYTES = 8 * CHUNK
A_CORES, B_CORES, WORK_SPACE, STAGING_BYTES = 0, 4 * CORE_BYTES, 68 * CORE_BYTES, 108 * CORE_BYTES


class Action(IntEnum):
    """What an op of kind HOPPER does. The comments list its operands, which follow its result."""

    INITIALIZE = 0  # mbarrier, count
    INVALIDATE = 1  # mbarrier
    ARRIVE = 2  # mbarrier, count, bytes to expect
    TRY_WAIT = 3  # mbarrier, parity
    LOAD = 4  # shared address, tensor map or global address, mbarrier, coordinates or bytes
    STORE = 5  # the same, with no use for the mbarrier
    COMMIT_STORES = 6
    WAIT_READS = 7
    WAIT_STORES = 8
    MULTIPLY = 9  # whether to add to the sums, B's descriptor, A's descriptor or registers
    FENCE_PRODUCTS = 10
    COMMIT_PRODUCTS = 11
    WAIT_PRODUCTS = 12
    FENCE_PROXY = 13
    GROW_REGISTERS = 14
    SHRINK_REGISTERS = 15


class Notice(IntEnum):
    """What the sanitizer is told of, beside the scheduler's `Event`s."""

    INITIALIZED = 10
    ARRIVED = 11
    PHASE_ENDED = 12
    PASSED = 13
    LOAD_ISSUED = 14
    LOAD_LANDED = 15
    STORE_ISSUED = 16
    STORE_READ = 17
    STORE_WRITTEN = 18
    PRODUCT_ISSUED = 19
    PRODUCTS_AWAITED = 20
    PROXY_FENCED = 21


class Fault(IntEnum):
    NOT_SHARED = 0
    MISALIGNED = 1
    LIMIT = 2
    NOT_INITIALIZED = 3
    BAD_COUNT = 4
    EXTRA_ARRIVAL = 5
    EXTRA_BYTES = 6
    BAD_TENSOR_MAP = 7
    BAD_COORDINATES = 8
    BAD_SIZE = 9
    BAD_DESCRIPTOR = 10
    PARTIAL_WARPGROUP = 11
    WARPS_DISAGREE = 12
    BAD_REGISTER_COUNT = 13
    SUMS_IN_FLIGHT = 14
    # The rest are the sanitizer's.
    SUMS_OVERWRITTEN = 15
    OPERAND_OVERWRITTEN = 16
    NO_PRODUCT_FENCE = 17
    NO_PROXY_FENCE = 18
    LOAD_IN_FLIGHT = 19
    STILL_READ = 20
    RACE = 21
    UNWRITTEN = 22
    INITIALIZATION_RACE = 23
    EARLY_ARRIVAL = 24
    AMBIGUOUS_PARITY = 25
    BARRIER_SHARED = 26
    NEVER_AWAITED = 27
    WAIT_OVERTAKEN = 28


STEP = record(
    action="i4",
    count="i4",  # of coordinates, of sums, of the groups that a wait leaves, or of registers
    handler="i8",
    tiles="i4",  # of 8 columns
    a_in_registers="i1",
    a_transposed="i1",
    b_transposed="i1",
    sums=("i4", MAX_SUMS),
)

# Which operands of an op may hold an accumulator or an A operand: a bit for each.
WATCH = record(reads="u2", writes="u2", is_move="i1")

# Axes run from the contiguous one outwards. The codes are those of `tensormap.replace`, which the fields are named for.
TENSOR_MAP = record(
    global_address="i8",
    global_stride=("i8", MAX_RANK - 1),  # bytes, from the second axis on
    global_dim=("u4", MAX_RANK),
    box_dim=("u4", MAX_RANK),
    element_stride=("u4", MAX_RANK),
    rank="u4",  # less one
    elemtype="u4",
    swizzle_mode="u4",
    interleave_layout="u4",
    fill_mode="u4",
    unused="u8",
)
ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)  # by `elemtype`

COPY = record(
    map=TENSOR_MAP,
    coordinates=("i8", MAX_RANK),
    host="i8",  # of the tensor's first element
    shared="i8",  # an offset in the block's shared memory
    rows="i8",
    row_bytes="i8",
    pc="i8",
    thread="i8",
    mbarrier="i8",
    group="i8",
    serial="i8",
    is_read="i8",
)

MBARRIER = record(
    address="i8",
    count="i8",
    pending="i8",  # arrivals
    expected_bytes="i8",  # in this phase
    landed_bytes="i8",
    expect_pc="i8",
    loads="i8",  # in flight
    phases="i8",  # that have ended
    pc="i8",  # of its initialization, as are the next two
    thread="i8",
    clock="i8",
    ended=("i8", 2),  # the clock at the end of the last phase, and of the one before
    # The warps that have passed a wait in this phase, and for each, when, where, and after how many products.
    passed="i8",
    pass_times=("u4", MAX_WARPS),
    pass_pcs=("i4", MAX_WARPS),
    pass_products=("i4", MAX_WARPS),
)

PRODUCT = record(pc="i8", a="i8", b="i8", adds="i8", accumulator="i8")
ACCUMULATOR = record(last="i8", version="i8", pc="i8", count="i8")  # `last` numbers its latest product

WARP_STATE = record(
    issued="i8",  # products
    computed="i8",
    awaited="i8",
    groups="i8",
    in_flight="i8",  # a bit for each accumulator
    registers="i8",
    fences="i8",
    has_waited="i8",  # since the last wgmma.fence
    wait_pc="i8",  # NONE unless its last op was a wait that failed
    wait_thread="i8",
    wait_mbarrier="i8",
    idle_wait_pc="i8",  # its last wait on an mbarrier, if that passed with no new phase
    group_ends=("i8", QUEUE),
    products=(PRODUCT, QUEUE),
    accumulators=(ACCUMULATOR, MAX_ACCUMULATORS),
)

HOPPER = record(
    steps="i8",
    watches="i8",
    watched="i8",  # the slots of the registers that may hold an accumulator
    watched_count="i8",
    launch_registers="i8",  # a thread's; 0 if the PTX does not settle it
    shared="i8",
    warps="i8",
    sums="i8",
    staging="i8",
    loads="i8",
    stores="i8",
    load_count="i8",
    store_count="i8",
    serial="i8",
    mbarrier_count="i8",
    spare_registers=("i8", GROUP_WARPS),
    store_groups=("i4", MAX_WARPS * 32),
    mbarriers=(MBARRIER, MAX_MBARRIERS),
    fault="i8",
    fault_pc="i8",
    fault_thread="i8",
    detail="i8",
    subject="i8",  # the mbarrier that a notice or a fault is about
    # The rest is the sanitizer's.
    shadows="i8",
    granules="i8",
    granule_count="i8",
    reads="i8",
    written_at="i8",  # for each register, how many times its warp had run wgmma.fence when it was last set
    repeated_wait_pc="i8",  # the last wait that passed on a phase which its thread had seen before
    threads="i8",  # in whole warps
    arrived=("i8", BARRIERS),  # the warps at each named barrier
    took_part=("i8", BARRIERS),  # those of the last time that it opened
    opened=("i8", BARRIERS),
    arrival_pc=("i8", BARRIERS),
)

# What `layout.SHADOW` lacks of a granule of shared memory. `readers` has a bit for each warp, then one for each
# warpgroup's products, then one for TMA stores; each of those has a READ of every granule.
GRANULE = record(readers="i8", block="i4", landed="u4", mbarrier="i4")  # `landed` is 0 unless TMA wrote it last
READ = record(clock="u4", lanes="u4", pc="i4")
PRODUCT_READERS, STORE_READER, READERS = MAX_WARPS, MAX_WARPS + WARPGROUPS, MAX_WARPS + WARPGROUPS + 1

# The entries of a vector clock that follow the two for each thread, and the clocks that follow the threads' own.
PRODUCT_ENTRIES, BARRIER_ENTRIES, MBARRIER_ENTRIES = 0, WARPGROUPS, WARPGROUPS + BARRIERS
SPARE_CLOCK, BARRIER_CLOCKS, MBARRIER_CLOCKS = 0, 1, 1 + BARRIERS

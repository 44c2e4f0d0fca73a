"""Loads, stores and atomics. The runtime has checked each lane's address before a handler runs.

It leaves a host address a lane in `machine.hosts`; an idle lane's points at zeros for a load and
at spare bytes for a store. If the lanes cover one run of bytes, it may set `machine.contiguous` instead.
"""

from collections.abc import Callable

from toolkit.emulator.instructions.floating import float_extremum
from toolkit.emulator.instructions.form import Form, Memory, UnsupportedError, instruction
from toolkit.emulator.instructions.integer import LOGIC
from toolkit.emulator.instructions.rounding import flush_subnormals, from_storage, to_storage
from toolkit.emulator.instructions.vectors import Value, deinterleave, interleave
from toolkit.emulator.layout import LANES, MAX_ACCESS_BYTES, Access, Kind
from toolkit.emulator.ptx import type_bits

SPACES = "global shared(::cta)? local const param(::func|::entry)?"
ORDERINGS = "weak volatile relaxed acquire release acq_rel sc cta gpu sys gl"
CACHE_HINTS = r"nc ca cg cs lu cv wb wt L[12]::\w+"
ACCESS_MODIFIERS = f"{SPACES} {ORDERINGS} {CACHE_HINTS} v[248]"


def declare_access(form: Form, access: Access, operand: int, size: int, lanes: int = -1) -> None:
    if size > MAX_ACCESS_BYTES or size & (size - 1):
        raise UnsupportedError
    form.kind, form.memory = Kind.MEMORY, Memory(access, operand, size, lanes)


def host_pointer(form: Form, lane: int) -> str:
    return form.code.assign(f"load ptr, ptr {form.machine_field('hosts', 8 * lane)}")


def branch_if_contiguous(form: Form) -> str:
    """Open the block `scattered`; the caller opens `contiguous`. Returns the run's start."""
    start = form.code.assign(f"load ptr, ptr {form.machine_field('contiguous')}")
    is_scattered = form.code.assign(f"icmp eq ptr {start}, null")
    form.code.lines += [f"br i1 {is_scattered}, label %scattered, label %contiguous", "scattered:"]
    return start


def gather(form: Form, size: int) -> str:
    """A pointer to the `size` bytes of every lane, one after another."""
    code, staging = form.code, form.machine_field("staging")
    start = branch_if_contiguous(form)
    for lane in range(LANES):
        code.store(code.pointer(staging, lane * size), code.load(host_pointer(form, lane), "u8", size))
    code.lines += ["br label %contiguous", "contiguous:"]
    return code.assign(f"phi ptr [{start}, %entry], [{staging}, %scattered]")


def scatter(form: Form, value: Value) -> None:
    code, staging = form.code, form.machine_field("staging")
    size = value.lanes * value.bits // 8 // LANES
    start = branch_if_contiguous(form)
    code.store(staging, value)
    for lane in range(LANES):
        piece = code.load(code.pointer(staging, lane * size), "u8", size, volatile=True)
        code.store(host_pointer(form, lane), piece)
    code.lines += ["ret void", "contiguous:"]
    code.store(start, value)


def integer_type(type: str) -> str:
    return type if type[0] == "s" else f"u{type_bits(type)}"


@instruction("ld ldu", ACCESS_MODIFIERS)
def load(form: Form) -> None:
    count, type = len(form.shape[0]), integer_type(form.type)
    size = count * type_bits(type) // 8
    declare_access(form, Access.READ, 1, size)
    form.write_all(deinterleave(form.code.load(gather(form, size), type, count * LANES), count))


@instruction("ld_argument", ACCESS_MODIFIERS)
def load_argument(form: Form) -> None:
    """`ld.param` of a kernel's argument, at an offset that was checked in translation."""
    code, count = form.code, len(form.shape[0])
    start = code.assign(f"load ptr, ptr {form.machine_field('parameters')}")
    offset = code.assign(f"load i64, ptr {form.op_field('offset')}")
    values = code.load(code.pointer(start, offset), integer_type(form.type), count)
    form.write_all([values.broadcast(source=element) for element in range(count)])


@instruction("st", ACCESS_MODIFIERS)
def store(form: Form) -> None:
    values = form.read_all(1)
    declare_access(form, Access.WRITE, 0, len(values) * values[0].bits // 8)
    scatter(form, interleave(values))


@instruction("copy_in copy_out", r"global shared bytes\d+")
def copy_half(form: Form) -> None:
    """The two halves of a cp.async, which hand the bytes over in `machine.staging`."""
    size = int(form.modifiers[-1].removeprefix("bytes"))
    staging = form.machine_field("staging")
    if form.name == "copy_in":
        declare_access(form, Access.READ, 0, size)
        form.code.store(staging, form.code.load(gather(form, size), "u32", size * LANES // 4))
    else:
        declare_access(form, Access.ASYNC_WRITE, 0, size)
        scatter(form, form.code.load(staging, "u32", size * LANES // 4))


ATOMICS: dict[str, Callable[..., Value]] = {
    **LOGIC,
    "add": lambda old, b: old + b,
    "min": lambda old, b: float_extremum("min", old, b) if old.is_float else old.minimum(b),
    "max": lambda old, b: float_extremum("max", old, b) if old.is_float else old.maximum(b),
    "inc": lambda old, b: (old + 1).replace(old >= b, 0),
    "dec": lambda old, b: (old - 1).replace(old.equals(0) | (old > b), b),
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: old.replace(old.equals(b), c),
}


def updated(form: Form, old: Value, operands: list[Value]) -> Value:
    update, type = ATOMICS[form.choice(" ".join(ATOMICS))], form.type
    if "f" not in type:
        return update(*(value.view(integer_type(type)) for value in (old, *operands)))
    numbers = [from_storage(value, type) if "16" in type else value.view(type) for value in (old, *operands)]
    if type == "f32" and "global" in form:  # the memory system's adder has no subnormals
        numbers = [flush_subnormals(number, type) for number in numbers]
        return flush_subnormals(update(*numbers), type).view(old.type)
    return to_storage(update(*numbers), type).view(old.type)


@instruction("atom red", f"{SPACES} {ORDERINGS} {' '.join(ATOMICS)} noftz")
def atomic(form: Form) -> None:
    """Lane after lane, each by compare-and-swap, since other blocks run on other cores."""
    code, bits = form.code, type_bits(form.type)
    address = 1 if form.name == "atom" else 0
    declare_access(form, Access.ATOMIC, address, bits // 8)
    form.flops = int("f" in form.type)
    word, type = f"i{bits}", f"u{bits}"
    operands = [form.read(index).view(type) for index in range(address + 1, len(form.shape))]
    olds, hosts = form.machine_field("staging"), form.machine_field("hosts")
    arrays = [form.machine_field("spare", 8 * LANES * index) for index in range(len(operands))]
    for array, operand in zip(arrays, operands, strict=True):
        code.store(array, operand)
    code.declarations["declare i32 @llvm.cttz.i32(i32, i1)"] = None
    code.lines += [
        "br label %attempt",
        "attempt:",
        "%waiting = phi i32 [%lanes, %entry], [%waiting, %attempt], [%rest, %next]",
        "%lane = call i32 @llvm.cttz.i32(i32 %waiting, i1 true)",
        f"%host = getelementptr ptr, ptr {hosts}, i32 %lane",
        "%target = load ptr, ptr %host",
        f"%old = load atomic {word}, ptr %target monotonic, align {bits // 8}",
    ]

    def of_lane(array: str) -> str:
        return code.assign(f"getelementptr {word}, ptr {array}, i32 %lane")

    old = Value(code, code.assign(f"bitcast {word} %old to <1 x {word}>"), type, 1)
    new = updated(form, old, [code.load(of_lane(array), type, 1) for array in arrays]).element()
    code.store(of_lane(olds), old)
    code.lines += [
        f"%swap = cmpxchg ptr %target, {word} %old, {word} {new} seq_cst seq_cst",
        f"%swapped = extractvalue {{{word}, i1}} %swap, 1",
        "br i1 %swapped, label %next, label %attempt",
        "next:",
        "%below = sub i32 %waiting, 1",
        "%rest = and i32 %waiting, %below",
        "%finished = icmp eq i32 %rest, 0",
        "br i1 %finished, label %done, label %attempt",
        "done:",
    ]
    if form.name == "atom":
        form.write(code.load(olds, type))


@instruction("membar fence", ORDERINGS)
def fence(form: Form) -> None:
    form.code.lines.append("fence seq_cst")


@instruction("prefetch prefetchu nanosleep", f"{SPACES} L[12] tensormap {CACHE_HINTS}")
def hint(form: Form) -> None:
    """These change only timing."""

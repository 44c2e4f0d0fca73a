"""Instructions in which the lanes of a warp exchange values, tensor cores included."""

import functools
import operator
import re

from toolkit.emulator.instructions.form import Form, UnsupportedError, instruction
from toolkit.emulator.instructions.memory import ATOMICS, declare_access, gather, scatter
from toolkit.emulator.instructions.rounding import from_storage, to_storage
from toolkit.emulator.instructions.vectors import Value, concatenate, deinterleave, interleave
from toolkit.emulator.layout import LANES, Access, Kind

TILE = 8  # ldmatrix moves 8x8 matrices, and each register of an mma operand holds 8 rows


def member_mask(form: Form) -> Value:
    """The last operand names the lanes that take part. Returns those of them that are running."""
    form.members = form.number(-1)
    return form.read(-1, "u32") & form.lane_mask().broadcast()


@instruction("activemask")
def active_mask(form: Form) -> None:
    form.write(form.lane_mask().broadcast())


@instruction("elect", "sync")
def elect(form: Form) -> None:
    leader = member_mask(form).call("cttz", flag="false")
    form.write_all([leader, leader.equals(form.code.sequence(range(LANES)))])


@instruction("shfl", "sync up down bfly idx")
def shuffle(form: Form) -> None:
    code = form.code
    member_mask(form)
    lane = code.sequence(range(LANES), "s32")
    distance, control = form.read(2, "s32") & 31, form.read(3, "s32")
    segment = (control >> 8) & 31
    edge = (lane & segment) | (control & 31 & ~segment)
    source = {
        "up": lane - distance,
        "down": lane + distance,
        "bfly": lane ^ distance,
        "idx": (lane & segment) | (distance & ~segment),
    }[form.choice("up down bfly idx")]
    in_range = source >= edge if "up" in form else source <= edge
    values, sources = form.machine_field("staging"), form.machine_field("spare")
    code.store(values, form.read(1))
    code.store(sources, lane.replace(in_range, source))
    picked = []
    for target in range(LANES):
        index = code.load(code.pointer(sources, 4 * target), "u32", 1, volatile=True).element()
        picked.append(code.load(code.assign(f"getelementptr i32, ptr {values}, i32 {index}"), "u32", 1))
    form.write_all([concatenate(picked), in_range][: len(form.shape[0])])


@instruction("vote", "sync all any uni ballot")
def vote(form: Form) -> None:
    members = member_mask(form) if "sync" in form else form.lane_mask().broadcast()
    ballot = form.read_mask(1).broadcast() & members
    everyone, nobody = ballot.equals(members), ballot.equals(0)
    results = {"ballot": ballot, "all": everyone, "any": ~nobody, "uni": everyone | nobody}
    form.write(results[form.choice("all any uni ballot")])


@instruction("match", "sync any all")
def match(form: Form) -> None:
    members, value = member_mask(form), form.read(1)
    equal = [value.equals(value.broadcast(source=lane)).to("u32") << lane for lane in range(LANES)]
    peers = functools.reduce(operator.or_, equal) & members
    if "any" in form:
        form.write(peers)
    else:
        agree = peers.equals(members)
        form.write_all([members.replace(~agree, 0), agree][: len(form.shape[0])])


@instruction("redux", "sync add min max and or xor", floating=False)
def reduce(form: Form) -> None:
    members, value = member_mask(form), form.read(1)
    name = form.choice("add min max and or xor")
    total = value.like(0) if name in ("add", "xor") else value
    for lane in range(LANES):
        is_member = ((members >> lane) & 1).equals(1)
        total = total.replace(is_member, ATOMICS[name](total, value.broadcast(source=lane)))
    form.write(total)


@instruction("bar barrier", "sync warp arrive red cta aligned popc and or")
def barrier(form: Form) -> None:
    """The scheduler does the waiting. Translation gives it: barrier, thread count, vote."""
    if "warp" in form:
        form.kind = Kind.WARP_BARRIER
        member_mask(form)
    else:
        form.kind = Kind.BARRIER_ARRIVE if "arrive" in form else Kind.BARRIER
        form.read(0, "u32")
        form.read(1, "u32")
        form.read_mask(2)


@instruction("barrier_result", "popc and or")
def barrier_result(form: Form) -> None:
    """The second half of a bar.red."""
    result = form.code.load(form.machine_field("vote_result"), "u32", 2)
    votes, voters = result.broadcast(source=0), result.broadcast(source=1)
    if form.shape[1][0] < 0:
        votes = voters - votes
    form.write({"popc": votes, "and": votes.equals(voters), "or": votes > 0}[form.modifiers[0]])


def transpose(matrix: Value, rows: int = TILE) -> Value:
    columns = matrix.lanes // rows
    return matrix.pick(row * columns + column for column in range(columns) for row in range(rows))


@instruction("ldmatrix", "sync aligned m8n8 x[124] trans shared(::cta)?")
def load_matrices(form: Form) -> None:
    """Eight lanes give the rows of each matrix; lane i gets elements 2i and 2i + 1 of it."""
    count = len(form.shape[0])
    if form.type != "b16" or count > 4:
        raise UnsupportedError
    form.whole_warp = True
    declare_access(form, Access.READ, 1, 2 * TILE, -1 if count == 4 else (1 << count * TILE) - 1)
    rows = gather(form, 2 * TILE)
    for index in range(count):
        matrix = form.code.load(form.code.pointer(rows, index * 2 * TILE * TILE), "u16", TILE * TILE)
        form.write(transpose(matrix) if "trans" in form else matrix, index)


@instruction("stmatrix", "sync aligned m8n8 x[124] trans shared(::cta)?")
def store_matrices(form: Form) -> None:
    """The reverse of ldmatrix."""
    matrices = [register.view("u16") for register in form.read_all(1, "u32")]
    count = len(matrices)
    if form.type != "b16" or f"x{count}" not in form:
        raise UnsupportedError
    form.whole_warp = True
    declare_access(form, Access.WRITE, 0, 2 * TILE, -1 if count == 4 else (1 << count * TILE) - 1)
    scatter(form, concatenate([transpose(matrix) if "trans" in form else matrix for matrix in matrices] * (4 // count)))


@instruction("movmatrix", "sync aligned m8n8 trans")
def transpose_matrix(form: Form) -> None:
    form.whole_warp = True
    form.write(transpose(form.read(1, "u32").view("u16")))


def read_tiles(form: Form, operand: int, type: str) -> list[Value]:
    """Each register of A or B, taken across the warp, is a row-major tile of 8 rows."""
    if type == "f64":
        return form.read_all(operand, type)
    registers = form.read_all(operand, "u32")
    if type == "tf32":
        return [(register & ~0x1FFF).view("f32") for register in registers]
    if type in ("s8", "u8"):
        return [register.view(type).to("s32") for register in registers]
    if type in ("f16", "bf16"):
        return [from_storage(register, type) for register in registers]
    raise UnsupportedError


def read_accumulators(form: Form, type: str) -> list[Value]:
    """C as row-major 8x8 tiles. A lane holds two neighbours of each, in one or two registers."""
    if type == "f16":
        return [from_storage(register, type) for register in form.read_all(3, "u32")]
    registers = form.read_all(3, type)
    return [interleave(registers[first : first + 2]) for first in range(0, len(registers), 2)]


@instruction("mma", r"sync aligned row col m16n8k\d+ m8n8k\d+")
def multiply_matrices(form: Form) -> None:
    """D = A B + C. A's registers go down the rows first, then along k; B's go along k."""
    code = form.code
    d_type, a_type, b_type, c_type = form.types
    rows, _, depth = map(int, re.findall(r"\d+", "".join(form.modifiers)))
    a_tiles, b_tiles = read_tiles(form, 1, a_type), read_tiles(form, 2, b_type)
    c_tiles, tile_depth = read_accumulators(form, c_type), a_tiles[0].lanes // TILE
    if (len(c_tiles) * TILE, len(b_tiles) * tile_depth) != (rows, depth):
        raise UnsupportedError
    form.whole_warp, form.flops = True, 2 * rows * TILE * depth // LANES

    # A goes through memory, from where one instruction broadcasts an element along a row of D.
    type, itemsize = a_tiles[0].type, a_tiles[0].bits // 8
    a_memory, tile_bytes = form.machine_field("staging"), a_tiles[0].lanes * itemsize
    for index, tile in enumerate(a_tiles):
        code.store(code.pointer(a_memory, index * tile_bytes), tile)
    b_rows = [row for tile in b_tiles for row in split_rows(transpose(tile))]
    results = []
    for band, c_tile in enumerate(c_tiles):
        d_rows = split_rows(c_tile)
        for k, b_row in enumerate(b_rows):
            tile_start = (k // tile_depth * len(c_tiles) + band) * tile_bytes
            for row in range(TILE):
                offset = tile_start + (row * tile_depth + k % tile_depth) * itemsize
                a = code.load(code.pointer(a_memory, offset), type, 1, volatile=True).broadcast(TILE)
                d = d_rows[row]
                d_rows[row] = a.call("fmuladd", b_row, d) if a.is_float else a * b_row + d
        d_tile = concatenate(d_rows)
        results += [to_storage(d_tile, d_type)] if d_type == "f16" else deinterleave(d_tile, 2)
    form.write_all(results)


def split_rows(matrix: Value) -> list[Value]:
    return [matrix.pick(range(first, first + TILE)) for first in range(0, matrix.lanes, TILE)]

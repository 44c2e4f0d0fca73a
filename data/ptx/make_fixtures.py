"""Writes the PTX in this folder, which other compilers make and the emulator's tests run.

Needs nvcc on the PATH and `pip install --no-deps triton nvidia-cutlass`, but no GPU:
python data/ptx/make_fixtures.py [sm_80] [triton_sm_90] [cute_sm_90]
"""

import gzip
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

FOLDER = Path(__file__).parent
NVCC_KERNELS = ("row_softmax", "half_pairs", "calls", "last_block_sum")
TILE = {"TILE_M": 64, "TILE_N": 64, "TILE_K": 32}
# The macros of cute_matmul.cu, by fixture.
CUTE_MACROS = "ELEMENT SUM A_MAJOR B_MAJOR C_MAJOR ATOM TILE_N A_IN_REGISTERS A_SIGN B_SIGN"
CUTE_KERNELS = {
    "k_128": "half_t float K K K SW128 256 0 One One",
    "k_64": "bfloat16_t float K K K SW64 96 0 Neg One",
    "k_32": "half_t half_t K K K SW32 48 0 One Neg",
    "k_0": "half_t float K K K INTER 24 0 One One",
    "mn_128": "bfloat16_t float MN MN MN SW128 128 0 One One",
    "mn_64": "half_t float MN MN MN SW64 64 0 Neg Neg",
    "mn_32": "half_t float MN MN MN SW32 32 0 One One",
    "mn_0": "half_t float MN MN MN INTER 32 0 One One",
    "registers": "half_t float K MN K SW128 64 1 Neg One",
    "registers_tf32": "tfloat32_t float K K K SW128 64 1 One One",
}


@triton.jit
def matmul(
    c, a, b, columns, depth,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """c = a @ b in float32, for row-major matrices whose sizes are multiples of the tile's.

    TRANSPOSED is 1 if `a` is stored transposed, and 2 if `b` is.
    """
    row = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    column = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    rows, k = tl.num_programs(0) * TILE_M, tl.arange(0, TILE_K)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(0, depth, TILE_K):
        across, down = (first + k)[None, :], (first + k)[:, None]
        a_tile = tl.load(a + across * rows + row if TRANSPOSED == 1 else a + row * depth + across)
        b_tile = tl.load(b + column * depth + down if TRANSPOSED == 2 else b + down * columns + column)
        total = tl.dot(a_tile, b_tile, total, input_precision=PRECISION)
    tl.store(c + row * columns + column, total)


@triton.jit
def layer_norm(y, mean, rstd, x, scale, bias, columns, TILE: tl.constexpr):
    """One program a row, which is at most TILE wide."""
    row, column = tl.program_id(0), tl.arange(0, TILE)
    inside = column < columns
    values = tl.load(x + row * columns + column, inside, 0).to(tl.float32)
    row_mean = tl.sum(values) / columns
    centred = tl.where(inside, values - row_mean, 0)
    row_rstd = 1 / tl.sqrt(tl.sum(centred * centred) / columns + 1e-5)
    tl.store(mean + row, row_mean)
    tl.store(rstd + row, row_rstd)
    out = centred * row_rstd * tl.load(scale + column, inside) + tl.load(bias + column, inside)
    tl.store(y + row * columns + column, out, inside)


@triton.jit
def layer_norm_backward(
    x_grad, scale_sums, bias_sums, x, scale, mean, rstd, y_grad, columns, rows_a_program, TILE: tl.constexpr
):
    """One program a run of rows. It leaves its share of the parameters' gradients in a row of the sums."""
    program, column = tl.program_id(0), tl.arange(0, TILE)
    inside = column < columns
    factors = tl.load(scale + column, inside, 0).to(tl.float32)
    scale_sum, bias_sum = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for row in range(program * rows_a_program, (program + 1) * rows_a_program):
        row_rstd = tl.load(rstd + row)
        normal = (tl.load(x + row * columns + column, inside, 0).to(tl.float32) - tl.load(mean + row)) * row_rstd
        grad = tl.load(y_grad + row * columns + column, inside, 0).to(tl.float32)
        weighted = grad * factors
        along_ones, along_normal = tl.sum(weighted) / columns, tl.sum(weighted * normal) / columns
        tl.store(x_grad + row * columns + column, (weighted - along_ones - normal * along_normal) * row_rstd, inside)
        scale_sum += grad * normal
        bias_sum += grad
    tl.store(scale_sums + program * columns + column, scale_sum, inside)
    tl.store(bias_sums + program * columns + column, bias_sum, inside)


@triton.jit
def tma_matmul(c, a, b, depth, TRANSPOSED: tl.constexpr):
    """`matmul` for any sizes, through tensor descriptors, whose blocks are the tiles."""
    TILE_M: tl.constexpr = c.block_shape[0]
    TILE_N: tl.constexpr = c.block_shape[1]
    TILE_K: tl.constexpr = a.block_shape[0] if TRANSPOSED == 1 else a.block_shape[1]
    row, column = tl.program_id(0) * TILE_M, tl.program_id(1) * TILE_N
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(depth, TILE_K)):
        first = step * TILE_K
        a_tile = a.load([first, row]).T if TRANSPOSED == 1 else a.load([row, first])
        b_tile = b.load([column, first]).T if TRANSPOSED == 2 else b.load([first, column])
        total = tl.dot(a_tile, b_tile, total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def specialized_matmul(c, a, b, rows, columns, depth):
    """c = a @ b.T by a producer warpgroup and two consumers. It builds its descriptors itself."""
    a_map = tl.make_tensor_descriptor(a, [rows, depth], [depth, 1], [128, 64])
    b_map = tl.make_tensor_descriptor(b, [columns, depth], [depth, 1], [128, 64])
    c_map = tl.make_tensor_descriptor(c, [rows, columns], [columns, 1], [128, 128])
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for step in tl.range(tl.cdiv(depth, 64), warp_specialize=True):
        total = tl.dot(a_map.load([row, step * 64]), b_map.load([column, step * 64]).T, total)
    c_map.store([row, column], total.to(tl.float16))


@triton.jit
def attend(q_tile, k_tile, v_tile, is_visible, row_max, row_sum, total):
    """One step of the online softmax, in powers of two."""
    scores = tl.where(is_visible, tl.dot(q_tile, k_tile.T), -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    total = tl.dot(weights.to(v_tile.dtype), v_tile, total * shrink[:, None])
    return new_max, row_sum * shrink + tl.sum(weights, 1), total


@triton.jit
def attention(out, q, k, v, length, TILE: tl.constexpr, SIZE: tl.constexpr):
    """Causal attention with weights 2^(q k), of arrays [heads, length, SIZE]. The length is a multiple of TILE."""
    first, steps = tl.program_id(0) * TILE, tl.arange(0, TILE)
    tile = (tl.program_id(1) * length + steps[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
    q_tile = tl.load(q + first * SIZE + tile)
    row_max, row_sum = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, SIZE), tl.float32)
    for key in range(0, first + TILE, TILE):
        k_tile, v_tile = tl.load(k + key * SIZE + tile), tl.load(v + key * SIZE + tile)
        is_visible = key + steps[None, :] <= first + steps[:, None]
        row_max, row_sum, total = attend(q_tile, k_tile, v_tile, is_visible, row_max, row_sum, total)
    tl.store(out + first * SIZE + tile, total / row_sum[:, None])


@triton.jit
def tma_attention(out, q, k, v, TILE: tl.constexpr, SIZE: tl.constexpr):
    """`attention` for any length, through descriptors of arrays [batch, length, heads, SIZE]."""
    first, head, batch, steps = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2), tl.arange(0, TILE)
    q_tile = q.load([batch, first, head, 0]).reshape(TILE, SIZE)
    row_max, row_sum = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, SIZE), tl.float32)
    for key in range(0, first + TILE, TILE):
        k_tile = k.load([batch, key, head, 0]).reshape(TILE, SIZE)
        v_tile = v.load([batch, key, head, 0]).reshape(TILE, SIZE)
        is_visible = key + steps[None, :] <= first + steps[:, None]
        row_max, row_sum, total = attend(q_tile, k_tile, v_tile, is_visible, row_max, row_sum, total)
    out.store([batch, first, head, 0], (total / row_sum[:, None]).to(out.dtype).reshape(1, TILE, 1, SIZE))


def triton_ptx(kernel, signature: dict[str, str], tile: dict[str, int | str], architecture: int = 80, **options) -> str:
    plain = [index for index, kind in enumerate(signature.values()) if not kind.startswith("tensordesc")]
    aligned = {(index,): [["tt.divisibility", 16]] for index in plain}
    source = ASTSource(kernel, signature | dict.fromkeys(tile, "constexpr"), tile, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    ptx = compiled.asm["ptx"].partition("\t.section")[0]  # the rest is debugging data
    ptx = re.sub(r'(\.file\s+\d+\s+")[^"]*/', r"\1", ptx)  # keep this machine's paths out
    ptx = re.sub(r"[ \t]*//.*", "", ptx)
    # What Triton's launcher would encode. Its swizzles are the driver's: 1, 2 and 3 for 32, 64 and 128 bytes.
    maps = [
        (each["block_size"], each["swizzle"] and 16 << each["swizzle"])
        for each in compiled.metadata.tensordesc_meta or ()
    ]
    boxes = f"// boxes and swizzles: {maps}\n" if maps else ""
    return f"// Triton {triton.__version__}, dynamic shared memory: {compiled.metadata.shared}\n{boxes}{ptx}"


def cute_ptx(settings: str) -> str:
    headers = Path(importlib.util.find_spec("cutlass_library").origin).parent / "source" / "include"
    macros = [f"-D{name}={value}" for name, value in zip(CUTE_MACROS.split(), settings.split(), strict=True)]
    options = ["-arch=sm_90a", "-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", f"-I{headers}", *macros]
    command = ["nvcc", "-ptx", *options, "-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED", "cute_matmul.cu", "-o", "-"]
    ptx = subprocess.run(command, cwd=FOLDER, check=True, stdout=subprocess.PIPE, text=True).stdout
    return f"// {' '.join(macros)}\n" + re.sub(r"[ \t]*// (begin|end) inline asm", "", ptx)


def nvcc_ptx(name: str) -> str:
    command = ["nvcc", "-ptx", "-arch=sm_80", f"-D{name.upper()}", "kernels.cu", "-o", "-"]
    return subprocess.run(command, cwd=FOLDER, check=True, stdout=subprocess.PIPE, text=True).stdout


def write(name: str, ptx: str) -> None:
    text = "".join(f"{line.rstrip()}\n" for line in ptx.splitlines() if line.strip())
    if name.startswith("sm_90/"):
        (FOLDER / f"{name}.ptx.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    else:
        (FOLDER / f"{name}.ptx").write_text(text)


def sm_80() -> None:
    for name in NVCC_KERNELS:
        write(f"nvcc_{name}", nvcc_ptx(name))
    products = [("f16", "fp16", 0), ("bf16", "bf16", 0), ("tf32", "fp32", 0)]
    products += [("f32", "fp32", 0), ("f32_transposed_a", "fp32", 1), ("f32_transposed_b", "fp32", 2)]
    for name, element, transposed in products:
        signature = {"c": "*fp32", "a": f"*{element}", "b": f"*{element}", "columns": "i32", "depth": "i32"}
        settings = TILE | {"PRECISION": "ieee" if name.startswith("f32") else "tf32", "TRANSPOSED": transposed}
        write(f"triton_matmul_{name}", triton_ptx(matmul, signature, settings))
    for name, element in ("f32", "fp32"), ("f16", "fp16"):
        kinds = dict.fromkeys(["mean", "rstd", "scale_sums", "bias_sums"], "*fp32")
        kinds |= dict.fromkeys(["columns", "rows_a_program"], "i32")
        for kernel in layer_norm, layer_norm_backward:
            signature = {argument: kinds.get(argument, f"*{element}") for argument in kernel.arg_names[:-1]}
            write(f"triton_{kernel.__name__}_{name}", triton_ptx(kernel, signature, {"TILE": 1024}))


def triton_sm_90() -> None:
    # The rows of a tile in shared memory set its swizzle: 32, 64 or 128 bytes.
    for name, element, transposed, n, k in [
        ("f16", "fp16", 0, 128, 64),
        ("bf16_transposed_a", "bf16", 1, 32, 32),
        ("f16_transposed_b", "fp16", 2, 64, 32),
        ("f16_narrow", "fp16", 0, 16, 16),
        ("tf32_transposed_b", "fp32", 2, 64, 32),
    ]:
        signature = {"c": "*fp32", "a": f"*{element}", "b": f"*{element}", "columns": "i32", "depth": "i32"}
        settings = {"TILE_M": 64, "TILE_N": n, "TILE_K": k, "PRECISION": "tf32", "TRANSPOSED": transposed}
        write(f"sm_90/triton_matmul_{name}", triton_ptx(matmul, signature, settings, 90))
    for name, element, transposed, m, n, k in [
        ("f16", "fp16", 0, 128, 128, 64),
        ("bf16_transposed_a", "bf16", 1, 64, 32, 32),
        ("f16_transposed_b", "fp16", 2, 64, 16, 16),
    ]:
        blocks = {"c": [m, n], "a": [k, m] if transposed == 1 else [m, k], "b": [n, k] if transposed == 2 else [k, n]}
        signature = {each: f"tensordesc<{'fp16' if each == 'c' else element}{blocks[each]}>" for each in blocks}
        settings = {"TRANSPOSED": transposed}
        write(f"sm_90/triton_tma_matmul_{name}", triton_ptx(tma_matmul, signature | {"depth": "i32"}, settings, 90))
    signature = dict.fromkeys("cab", "*fp16") | dict.fromkeys(["rows", "columns", "depth"], "i32")
    write("sm_90/triton_specialized_matmul", triton_ptx(specialized_matmul, signature, {}, 90))
    signature = {"out": "*fp32"} | dict.fromkeys("qkv", "*fp16") | {"length": "i32"}
    write("sm_90/triton_attention", triton_ptx(attention, signature, {"TILE": 64, "SIZE": 64}, 90))
    signature = {"out": "tensordesc<fp32[1, 64, 1, 128]>"} | dict.fromkeys("qkv", "tensordesc<fp16[1, 64, 1, 128]>")
    write("sm_90/triton_tma_attention", triton_ptx(tma_attention, signature, {"TILE": 64, "SIZE": 128}, 90))


def cute_sm_90() -> None:
    for name, settings in CUTE_KERNELS.items():
        write(f"sm_90/cute_matmul_{name}", cute_ptx(settings))


if __name__ == "__main__":
    for make in sm_80, triton_sm_90, cute_sm_90:
        if make.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            make()

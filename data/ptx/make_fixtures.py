"""Writes the PTX in this folder, which other compilers make and the emulator's tests run.

Needs nvcc on the PATH and `pip install --no-deps triton`, but no GPU: python data/ptx/make_fixtures.py
"""

import re
import subprocess
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

FOLDER = Path(__file__).parent
NVCC_KERNELS = ("row_softmax", "half_pairs", "calls", "last_block_sum")
TILE = {"TILE_M": 64, "TILE_N": 64, "TILE_K": 32}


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


def triton_ptx(kernel, signature: dict[str, str], tile: dict[str, int | str]) -> str:
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = ASTSource(kernel, signature | dict.fromkeys(tile, "constexpr"), tile, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    ptx = compiled.asm["ptx"].partition("\t.section")[0]  # the rest is debugging data
    ptx = re.sub(r'(\.file\s+\d+\s+")[^"]*/', r"\1", ptx)  # keep this machine's paths out
    ptx = re.sub(r"[ \t]*//.*", "", ptx)
    return f"// Triton {triton.__version__}, dynamic shared memory: {compiled.metadata.shared}\n{ptx}"


def nvcc_ptx(name: str) -> str:
    command = ["nvcc", "-ptx", "-arch=sm_80", f"-D{name.upper()}", "kernels.cu", "-o", "-"]
    return subprocess.run(command, cwd=FOLDER, check=True, stdout=subprocess.PIPE, text=True).stdout


def write(name: str, ptx: str) -> None:
    (FOLDER / f"{name}.ptx").write_text("".join(f"{line.rstrip()}\n" for line in ptx.splitlines() if line.strip()))


if __name__ == "__main__":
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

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
def matmul(c, a, b, columns, depth, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    """c = a @ b in float32, for row-major matrices whose sizes are multiples of the tile's."""
    row = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    column = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    k = tl.arange(0, TILE_K)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(0, depth, TILE_K):
        a_tile = tl.load(a + row * depth + (first + k)[None, :])
        b_tile = tl.load(b + (first + k)[:, None] * columns + column)
        total = tl.dot(a_tile, b_tile, total)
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


def triton_ptx(kernel, signature: dict[str, str], tile: dict[str, int]) -> str:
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
    for element, name in [("fp16", "f16"), ("bf16", "bf16"), ("fp32", "tf32")]:
        signature = {"c": "*fp32", "a": f"*{element}", "b": f"*{element}", "columns": "i32", "depth": "i32"}
        write(f"triton_matmul_{name}", triton_ptx(matmul, signature, TILE))
    pointers = dict.fromkeys(["y", "mean", "rstd", "x", "scale", "bias"], "*fp32")
    write("triton_layer_norm", triton_ptx(layer_norm, pointers | {"columns": "i32"}, {"TILE": 1024}))

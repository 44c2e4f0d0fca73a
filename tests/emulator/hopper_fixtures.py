"""Launches the sm_90a PTX that Triton and CuTe produced. Each runner returns what it got, what is right, and a profile.

Products are of small integers, so that they are exact in every format.
"""

import ast
import gzip
import re
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from toolkit.emulator import TensorMap, launch

FOLDER = Path(__file__).parents[2] / "data" / "ptx" / "sm_90"
NAMES = sorted(path.name.removesuffix(".ptx.gz") for path in FOLDER.glob("*.ptx.gz"))
HOPPER = (9, 0, "a")


def fixture(name):
    return gzip.decompress((FOLDER / f"{name}.ptx.gz").read_bytes()).decode()


def run(name, ptx=None, **options):
    runner = next(runner for start, runner in RUNNERS.items() if name.startswith(start))
    return runner(name, ptx or fixture(name), compute_capability=HOPPER, **options)


def operands(name, rows, columns, depth):
    """a, b, and their product."""
    dtype = (
        bfloat16 if re.search("bf16|bfloat16", name) else np.float32 if re.search("tf32|tfloat", name) else np.float16
    )
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float64) for shape in [(rows, depth), (depth, columns)])
    return a.astype(dtype), b.astype(dtype), a @ b


def stored(matrix, is_transposed):
    return np.ascontiguousarray(matrix.T if is_transposed else matrix)


def launch_triton(ptx, grid, *args, scratch=None, **options):
    threads, shared_bytes = (int(re.search(pattern, ptx)[1]) for pattern in (r"\.reqntid (\d+)", r"memory: (\d+)"))
    return launch(ptx, grid, threads, *args, scratch, None, shared_bytes=shared_bytes, **options)


def triton_maps(ptx):
    return ast.literal_eval(re.search("boxes and swizzles: (.*)", ptx)[1])


def descriptors(ptx, *arrays):
    """Triton passes each as a tensor map, a shape and strides."""
    for array, (box, swizzle) in zip(arrays, triton_maps(ptx), strict=True):
        yield from (TensorMap(array, box, swizzle), *array.shape, *(each // array.itemsize for each in array.strides))


def triton_matmul(name, ptx, **options):
    tile = int(re.search(r"m64n(\d+)", ptx)[1])
    a, b, expected = operands(name, 128, 2 * tile, 320)
    c, a, b = np.zeros(expected.shape, np.float32), stored(a, "transposed_a" in name), stored(b, "transposed_b" in name)
    return c, expected, launch_triton(ptx, (2, 2), c, a, b, 2 * tile, 320, **options)


def triton_tma_matmul(name, ptx, **options):
    rows, columns = triton_maps(ptx)[0][0][0], int(re.search(r"m64n(\d+)", ptx)[1])
    a, b, expected = operands(name, 2 * rows - 24, 2 * columns - 8, 296)
    c, a, b = np.zeros(expected.shape, np.float16), stored(a, "transposed_a" in name), stored(b, "transposed_b" in name)
    return c, expected, launch_triton(ptx, (2, 2), *descriptors(ptx, c, a, b), 296, **options)


def triton_specialized_matmul(name, ptx, **options):
    a, b, expected = operands(name, 200, 120, 464)
    c, scratch = np.zeros(expected.shape, np.float16), np.zeros(2 * 1024, np.uint8)
    return c, expected, launch_triton(ptx, 2, c, a, stored(b, True), 200, 120, 464, scratch=scratch, **options)


def attention_inputs(*shape):
    random = np.random.default_rng(0)
    return [(random.normal(size=shape) * scale).astype(np.float16) for scale in (0.25, 1, 1)]


def causal_attention(q, k, v):
    weights = np.tril(np.exp2(q.astype(np.float64) @ k.astype(np.float64).swapaxes(-1, -2)))
    return weights / weights.sum(axis=-1, keepdims=True) @ v.astype(np.float64)


def triton_attention(name, ptx, **options):
    q, k, v = attention_inputs(2, 320, 64)
    out = np.zeros(q.shape, np.float32)
    return out, causal_attention(q, k, v), launch_triton(ptx, (5, 2), out, q, k, v, 320, **options)


def triton_tma_attention(name, ptx, **options):
    q, k, v = attention_inputs(2, 270, 3, 128)
    out, expected = np.zeros(q.shape, np.float32), causal_attention(*(each.swapaxes(1, 2) for each in (q, k, v)))
    return out, expected.swapaxes(1, 2), launch_triton(ptx, (5, 3, 2), *descriptors(ptx, out, q, k, v), **options)


def cute_matmul(name, ptx, rows=200, depth=424, **options):
    macros = dict(re.findall(r"-D(\w+)=(\w+)", ptx.partition("\n")[0]))
    tile, swizzle = int(macros["TILE_N"]), 0 if macros["ATOM"] == "INTER" else int(macros["ATOM"][2:])
    a, b, expected = operands(macros["ELEMENT"], rows, 2 * tile - 8, depth)
    c, tile_depth = np.zeros(expected.shape, np.float16), 128 // a.itemsize

    def tensor_map(matrix, major, tile_shape):
        """CuTe's box is a swizzle wide, and spans the tile's other axis."""
        is_transposed = macros[major] == "MN"
        box = tile_shape[is_transposed], (swizzle or 16) // matrix.itemsize
        return TensorMap(stored(matrix, is_transposed), box, swizzle)

    maps = [
        tensor_map(c, "C_MAJOR", (128, tile)),
        tensor_map(a, "A_MAJOR", (128, tile_depth)),
        tensor_map(b.T, "B_MAJOR", (tile, tile_depth)),
    ]
    shared_bytes = 3 * (128 + tile) * 128 + 2 * 128 * tile + 48
    profile = launch(ptx, (-(-rows // 128), 2), 384, *maps, *c.shape, depth, shared_bytes=shared_bytes, **options)
    sign = 1 if macros["A_SIGN"] == macros["B_SIGN"] else -1
    return stored(maps[0].array, macros["C_MAJOR"] == "MN"), sign * expected, profile


RUNNERS = {
    runner.__name__: runner
    for runner in [
        triton_matmul,
        triton_tma_matmul,
        triton_specialized_matmul,
        triton_attention,
        triton_tma_attention,
        cute_matmul,
    ]
}

"""A case for each family of kernels, at GPT-2's width, with the same in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import toolkit as tk

WIDTH, HEAD_SIZE, EXPERTS = 768, 64, 16


class Sizes(NamedTuple):
    tokens: int
    length: int
    heads: int
    vocabulary: int
    matrix: int
    dtype: np.dtype = tk.bfloat16

    def normal(self, *shape: int, seed: int = 0) -> np.ndarray:
        return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(self.dtype)


# Several times the largest L2 cache.
FULL, SMALL = Sizes(131072, 2048, 12, 50257, 8192), Sizes(64, 32, 1, 101, 64)


class Case(NamedTuple):
    arrays: list[np.ndarray]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    """Gets the module `torch` first."""
    least_bytes: tuple[int, int] = (0, 0)
    """Forward and backward, like `flops`."""
    flops: tuple[int, int] = (0, 0)
    peers: tuple[str, ...] = ("eager", "compiled")
    """The ways to run `theirs`."""
    is_random: bool = False


def _over_rows(
    ours: Any, theirs: Any, sizes: Sizes, passes: tuple[int, int] = (2, 3), vectors: int = 0, matrices: int = 1
) -> Case:
    arrays = [sizes.normal(sizes.tokens, WIDTH, seed=seed) for seed in range(matrices)]
    least_bytes = passes[0] * arrays[0].nbytes, passes[1] * arrays[0].nbytes
    return Case(arrays + [sizes.normal(WIDTH, seed=seed) for seed in range(vectors)], ours, theirs, least_bytes)


def their_rope(torch: Any, x: Any, theta: float = 1e4) -> Any:
    positions, pairs = (torch.arange(n, device=x.device, dtype=torch.float32) for n in (x.shape[1], x.shape[3] // 2))
    angles = positions[:, None, None] * theta ** (pairs * -2 / x.shape[3])
    (a, b), sine, cosine = x.chunk(2, -1), angles.sin().to(x.dtype), angles.cos().to(x.dtype)
    return torch.cat([a * cosine - b * sine, a * sine + b * cosine], -1)


def rope(sizes: Sizes) -> Case:
    x = sizes.normal(sizes.tokens // sizes.length, sizes.length, WIDTH // HEAD_SIZE, HEAD_SIZE)
    return Case([x], tk.ops.rope, their_rope, (2 * x.nbytes, 2 * x.nbytes))


def dropout(sizes: Sizes) -> Case:
    case = _over_rows(tk.ops.dropout, lambda torch, x: torch.nn.functional.dropout(x), sizes, (2, 2))
    return case._replace(is_random=True)


def mixture(sizes: Sizes) -> Case:
    def ours(x: tk.Tensor, gates: tk.Tensor) -> tk.Tensor:
        slots, weights, scatter_index, _, _ = tk.ops.moe_gate_dispatch(x, gates, k=2, capacity=2 * len(x) // EXPERTS)
        return tk.ops.moe_combine(slots, weights, scatter_index)

    def theirs(torch: Any, x: Any, gates: Any) -> Any:
        weights, experts = gates.topk(2)
        order = experts.flatten().argsort(stable=True)
        slots = x[order // 2]
        return (slots[order.argsort()].view(len(x), 2, -1) * weights[..., None]).sum(1)

    # Every expert is chosen equally often, so none overflows.
    ranks = (np.random.default_rng(0).permutation(sizes.tokens)[:, None] + np.arange(EXPERTS)) % EXPERTS
    x = sizes.normal(sizes.tokens, WIDTH)
    return Case([x, (ranks / 16).astype(sizes.dtype)], ours, theirs, (6 * x.nbytes, 8 * x.nbytes))


def _ids(sizes: Sizes, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(sizes.vocabulary, size=count)


def embedding(sizes: Sizes) -> Case:
    table = sizes.normal(sizes.vocabulary, WIDTH)
    rows_bytes = sizes.tokens * table[0].nbytes
    return Case(
        [table, _ids(sizes, sizes.tokens)],
        lambda table, ids: tk.ops.embedding(ids, table),
        lambda torch, table, ids: torch.nn.functional.embedding(ids, table),
        (2 * rows_bytes, rows_bytes + table.nbytes),
    )


def cross_entropy(sizes: Sizes) -> Case:
    """Times the number of rows, or float16 gradients would underflow."""
    logits = sizes.normal(sizes.tokens // 32, sizes.vocabulary)
    return Case(
        [logits, _ids(sizes, len(logits))],
        lambda logits, labels: tk.ops.cross_entropy(logits, labels) * len(labels),
        lambda torch, logits, labels: torch.nn.functional.cross_entropy(logits, labels) * len(labels),
        (logits.nbytes, 2 * logits.nbytes),
    )


def _product(sizes: Sizes, rows: int, columns: int, depth: int, transpose_b: bool = False) -> Case:
    flops = 2 * rows * columns * depth
    return Case(
        [sizes.normal(rows, depth), sizes.normal(*((columns, depth) if transpose_b else (depth, columns)), seed=1)],
        partial(tk.ops.matmul, transpose_b=transpose_b),
        lambda torch, a, b: a @ (b.T if transpose_b else b),
        flops=(flops, 2 * flops),
        peers=("cuBLAS",),
    )


def grouped_matmul(sizes: Sizes) -> Case:
    x, weights = sizes.normal(sizes.tokens // 2, WIDTH), sizes.normal(EXPERTS, WIDTH, WIDTH // 4)
    counts = np.bincount(np.random.default_rng(0).integers(EXPERTS, size=len(x)), minlength=EXPERTS)
    flops = 2 * len(x) * weights[0].size
    return Case(
        [x, weights, counts],
        tk.ops.grouped_matmul,
        lambda torch, x, weights, _: torch.cat([a @ b for a, b in zip(x.split(counts.tolist()), weights, strict=True)]),
        flops=(flops, 2 * flops),
        peers=("a loop",),
    )


def their_attention(torch: Any, *qkv: Any, **options: Any) -> Any:
    heads_first = (each.transpose(1, 2) for each in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def attention(sizes: Sizes, causal: bool, scale: int = 1) -> Case:
    """`scale` multiplies the length and the head size."""
    length = scale * sizes.length
    shape = max(sizes.tokens // 2 // scale // length, 1), length, sizes.heads, scale * HEAD_SIZE
    qkv = [sizes.normal(*shape, seed=seed) for seed in range(3)]
    product = 2 * qkv[0].size * length // (1 + causal)
    ours, theirs = partial(tk.ops.attention, causal=causal), partial(their_attention, is_causal=causal)
    return Case(qkv, ours, theirs, flops=(2 * product, 5 * product), peers=("flash", "cuDNN"))


FAMILIES: dict[str, Callable[[Sizes], Case]] = {
    "layer norm": partial(
        _over_rows,
        tk.ops.layer_norm,
        lambda torch, x, *affine: torch.nn.functional.layer_norm(x, (WIDTH,), *affine),
        vectors=2,
    ),
    "RMSNorm": partial(
        _over_rows,
        tk.ops.rms_norm,
        lambda torch, x, scale: torch.nn.functional.rms_norm(x, (WIDTH,), scale, 1e-6),
        vectors=1,
    ),
    "SwiGLU": partial(
        _over_rows, tk.ops.swiglu, lambda torch, a, b: torch.nn.functional.silu(a) * b, passes=(3, 5), matrices=2
    ),
    "rope": rope,
    "GELU": partial(_over_rows, tk.ops.gelu, lambda torch, x: torch.nn.functional.gelu(x)),
    "softmax": partial(_over_rows, tk.ops.softmax, lambda torch, x: x.softmax(-1)),
    "dropout": dropout,
    "dispatch and combine": mixture,
    "embedding": embedding,
    "cross-entropy": cross_entropy,
    "matmul": lambda sizes: _product(sizes, sizes.tokens // 2, 4 * WIDTH, WIDTH),
    "grouped matmul": grouped_matmul,
    "causal attention": partial(attention, causal=True),
}
CASES = FAMILIES | {
    "square matmul": lambda sizes: _product(sizes, *[sizes.matrix] * 3),
    "logits matmul": lambda sizes: _product(sizes, sizes.matrix // 2, sizes.vocabulary, WIDTH, transpose_b=True),
    "causal attention, size 128": partial(attention, causal=True, scale=2),
    "full attention, size 128": partial(attention, causal=False, scale=2),
}

"""Comparisons that the op tests share."""

import itertools

import numpy as np

import toolkit as tk

FLOATS = [tk.float16, tk.bfloat16, tk.float32, tk.float64]
# Relative to the largest expected magnitude: a few roundings of the dtype.
TOLERANCES = {tk.float16: 4e-3, tk.bfloat16: 3e-2, tk.float32: 2e-5, tk.float64: 1e-12}


def normal(*shape, dtype=tk.float32, seed=0):
    """Seeded values, already rounded to `dtype`."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def exact(value):
    return np.asarray(value).astype(np.float64)


def assert_close(actual, expected, tolerance=None):
    """Shapes must match, and a NaN on either side fails. The tolerance is that of `actual`'s dtype."""
    limit = TOLERANCES[actual.dtype] if tolerance is None else tolerance
    actual, expected = exact(actual), exact(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit * scale, equal_nan=False)


def values_and_gradients(function, inputs):
    """The output of `function`, and the gradients of its inputs for a seeded output gradient."""
    out = function(*inputs)
    out.backward(normal(*out.shape, dtype=out.dtype, seed=99))
    return out, [value.grad for value in inputs]


def leaves(arrays, device):
    return [tk.tensor(array, device=device, requires_grad=array.dtype in FLOATS) for array in arrays]


def assert_matches_reference(function, reference, *arrays, device, tolerance=None):
    """`function` on tensors against `reference` on float64 arrays: the output, then each gradient.

    The gradients are compared with central differences of the reference, along a few random directions.
    """
    out, grads = values_and_gradients(function, leaves(arrays, device))
    wide = [exact(array) if array.dtype in FLOATS else array for array in arrays]
    assert_close(out, reference(*wide), tolerance)
    out_grad = exact(normal(*out.shape, dtype=out.dtype, seed=99))
    for index, grad in enumerate(grads):
        if arrays[index].dtype not in FLOATS:
            continue
        assert (grad.shape, grad.dtype) == (arrays[index].shape, arrays[index].dtype)
        limit = max(TOLERANCES[grad.dtype] if tolerance is None else tolerance, 1e-7)
        for seed in range(3):
            direction = normal(*grad.shape, dtype=tk.float64, seed=seed + 7)
            ends = [
                reference(*wide[:index], wide[index] + step * direction, *wide[index + 1 :]) for step in (1e-6, -1e-6)
            ]
            slope = np.sum((ends[0] - ends[1]) * out_grad) / 2e-6
            assert abs(np.sum(exact(grad) * direction) - slope) <= limit * max(np.linalg.norm(exact(grad)), 1)


def every_placement(ndim, mesh):
    choices = [tk.Replicate(), tk.Partial(), *map(tk.Shard, range(ndim))]
    return [list(each) for each in itertools.product(choices, repeat=mesh.ndim)]


def scattered(array, mesh, placements, device="cpu"):
    """Like `tk.shard`, but every rank of a partial axis holds a share, so a rule that skips a reduction is caught."""
    spec = tk.sharding.Spec.from_placements(array.shape, mesh, placements)
    if not spec.partial or array.dtype not in FLOATS:
        return tk.shard(array, mesh, placements, device, requires_grad=array.dtype in FLOATS)
    shares = normal(*(mesh.shape[dim] for dim in spec.partial), *array.shape, dtype=tk.float64, seed=5)
    axes = tuple(range(len(spec.partial)))
    shares += (exact(array) - shares.sum(axes)) / np.prod(shares.shape[: len(axes)])
    pieces = [
        shares[(*(mesh.coordinates(rank)[dim] for dim in spec.partial), *spec.slices(rank), ...)].astype(array.dtype)
        for rank in range(mesh.size)
    ]
    return tk.from_local(pieces, mesh, placements, requires_grad=True, device=device)


def assert_sharding_changes_nothing(function, *arrays, mesh=None, device="cpu", samples=40):
    """Values and gradients under a seeded sample of placements, against one device."""
    mesh = mesh or tk.Mesh({"a": 2, "b": 3})
    tk.seed(1)
    expected, expected_grads = values_and_gradients(function, leaves(arrays, device))
    generator = np.random.default_rng(0)
    options = [every_placement(array.ndim, mesh) for array in arrays]
    for _ in range(samples):
        chosen = [each[generator.integers(len(each))] for each in options]
        inputs = [scattered(array, mesh, placements, device) for array, placements in zip(arrays, chosen, strict=True)]
        tk.seed(1)
        out, grads = values_and_gradients(function, inputs)
        try:
            assert_close(out, expected)
            for value, grad, expected_grad in zip(inputs, grads, expected_grads, strict=True):
                if expected_grad is not None:
                    assert grad.placements == value.placements
                    assert_close(grad, expected_grad)
        except AssertionError as error:
            error.add_note(f"placements: {chosen}")
            raise

"""Comparisons that the op tests share."""

import itertools

import ml_dtypes
import numpy as np

import toolkit as tk
from tests.bounded import HALVES, Bounded, compute_eps, exact, rounding

FLOATS = [tk.float16, tk.bfloat16, tk.float32, tk.float64]
# Relative to each element, for a value of unknown arithmetic: one last place of 16 bits, or 64 of the compute dtype.
TOLERANCES = {tk.float16: 2.0**-10, tk.bfloat16: 2.0**-7, tk.float32: 2.0**-17, tk.float64: 2.0**-46}
# How many times its estimated rounding error an element may be off: the worst of millions is several times the typical.
ROUNDINGS = 4
# With 8, an element's measured noise is too low by chance about once in five million: GPT-2 has more elements.
DRAWS = 16


def normal(*shape, dtype=tk.float32, seed=0):
    """Seeded values, already rounded to `dtype`."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def assert_close(actual, expected, tolerance=None, *, terms=0, noise=0):
    """Element by element. Shapes must match, and a NaN on either side fails.

    A `Bounded` reference knows what its arithmetic allows, and `actual` may be rounded once more, to its dtype. A plain
    one allows `tolerance` of each element; by default, that of `actual`'s dtype. Where that is not enough, because
    terms cancel, give `terms`, the sum of their magnitudes, or the `noise` that `rounding_noise` measures.
    """
    dtype, found, wanted = actual.dtype, exact(actual), exact(expected)
    assert found.shape == wanted.shape
    allowed = ROUNDINGS * (compute_eps(dtype) * np.asarray(terms) + noise)
    if tolerance is not None:
        allowed = allowed + (tolerance * np.abs(wanted) if tolerance else 0)
    elif isinstance(expected, Bounded):
        allowed = allowed + ROUNDINGS * np.sqrt(expected.variance) + rounding(wanted, dtype) + _underflow(dtype)
    else:
        allowed = allowed + TOLERANCES[dtype] * np.abs(wanted) + rounding(0, dtype) + _underflow(dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = np.abs(found - wanted)
        is_wrong = ~((found == wanted) | (np.isfinite(errors) & (errors <= allowed)))
        if is_wrong.any():
            worst = np.unravel_index(np.argmax(np.where(is_wrong, errors / allowed, 0)), found.shape)
            margin = np.broadcast_to(allowed, found.shape)[worst]
            raise AssertionError(
                f"{is_wrong.sum():,} of {found.size:,} {dtype} elements differ. The worst, at {list(map(int, worst))}, "
                f"is {found[worst]:.9g}; wanted {wanted[worst]:.9g} +- {margin:.2g}"
            )


def _underflow(dtype):
    """Fast exponentials flush subnormal results to zero."""
    return float(np.finfo(np.float64 if dtype == tk.float64 else np.float32).smallest_normal)


def rounding_noise(run, *arrays):
    """For code that has no reference: how far each element of each result of `run` moves when its inputs are rounded.

    In 32 and 64 bits that is taken four times: the steps in between round too, and a few draws give a rough figure.
    """
    generator, centres = np.random.default_rng(0), list(map(exact, run(*arrays)))

    def nudged(array):
        if array.dtype not in FLOATS:
            return array
        step = (1 if array.dtype in HALVES else 2) * float(ml_dtypes.finfo(array.dtype).eps)
        return np.asarray(exact(array) * (1 + step * generator.standard_normal(array.shape))).astype(array.dtype)

    squares = [np.zeros(centre.shape) for centre in centres]
    for _ in range(DRAWS):
        for total, moved, centre in zip(squares, run(*map(nudged, arrays)), centres, strict=True):
            total += (exact(moved) - centre) ** 2
    factor = 1 if any(array.dtype in HALVES for array in arrays) else 4
    return [factor * np.sqrt(total / DRAWS) for total in squares]


def parameter_noise(build, run):
    """The `rounding_noise` in the results of ``run(model)``, from the parameters of ``build()``."""

    def with_parameters(*arrays):
        model = build()
        with tk.no_grad():
            for parameter, array in zip(model.parameters(), arrays, strict=True):
                parameter.copy_(array)
        return run(model)

    return rounding_noise(with_parameters, *(each.numpy() for each in build().parameters()))


def assert_all_close(actuals, expected, noises):
    for index, (actual, wanted, noise) in enumerate(zip(actuals, expected, noises, strict=True)):
        try:
            assert_close(actual, wanted, noise=noise)
        except AssertionError as error:
            error.add_note(f"in result {index}")
            raise


def values_and_gradients(function, inputs):
    """The output of `function`, and the gradients of its inputs for a seeded output gradient."""
    out = function(*inputs)
    out.backward(normal(*out.shape, dtype=out.dtype, seed=99))
    return out, [value.grad for value in inputs]


def leaves(arrays, device):
    return [tk.tensor(array, device=device, requires_grad=array.dtype in FLOATS) for array in arrays]


def reference_values_and_gradients(reference, arrays, out_dtype=None, stepwise=False):
    """What `values_and_gradients` should give, from a NumPy formula."""
    inputs = [Bounded(x, stepwise=stepwise, requires_grad=True) if x.dtype in FLOATS else x for x in arrays]
    out = reference(*inputs)
    out.backward(normal(*out.shape, dtype=out.dtype if out_dtype is None else out_dtype, seed=99))
    return out, [getattr(value, "grad", None) for value in inputs]


def assert_matches_reference(function, reference, *arrays, device):
    """`function` on tensors against `reference` on `Bounded` arrays: each element of the output and of each gradient.

    A formula that is its own reference runs as an op a step, so every step is rounded to the data's dtype.
    """
    out, grads = values_and_gradients(function, leaves(arrays, device))
    expected, expected_grads = reference_values_and_gradients(reference, arrays, out.dtype, function is reference)
    assert_close(out, expected)
    for array, grad, expected_grad in zip(arrays, grads, expected_grads, strict=True):
        if array.dtype in FLOATS:
            assert grad.dtype == array.dtype
            assert_close(grad, expected_grad)


def results_and_noise(function, *arrays, device="cpu"):
    """The output and the gradients that there are, on one device, and their `rounding_noise`."""

    def run(*arrays, device="cpu"):
        *inputs, out_grad = arrays
        tk.seed(1)
        tensors = leaves(inputs, device)
        out = function(*tensors)
        out.backward(out_grad)
        return [out, *(each.grad for each in tensors if each.grad is not None)]

    with tk.no_grad():
        out = function(*leaves(arrays, "cpu"))
    arrays = (*arrays, normal(*out.shape, dtype=out.dtype, seed=99))
    return run(*arrays, device=device), rounding_noise(run, *arrays)


def every_placement(ndim, mesh):
    choices = [tk.Replicate(), tk.Partial(), *map(tk.Shard, range(ndim))]
    return [list(each) for each in itertools.product(choices, repeat=mesh.ndim)]


def scattered(array, mesh, placements, device="cpu", whole=False):
    """Like `tk.shard`, but every rank of a partial axis holds a share, so a rule that skips a reduction is caught.

    With `whole`, the shares are whole multiples of the value, so that whole numbers add up exactly.
    """
    spec = tk.sharding.Spec.from_placements(array.shape, mesh, placements)
    if not spec.partial or array.dtype not in FLOATS:
        return tk.shard(array, mesh, placements, device, requires_grad=array.dtype in FLOATS)
    shares = normal(*(mesh.shape[dim] for dim in spec.partial), *array.shape, dtype=tk.float64, seed=5)
    axes = tuple(range(len(spec.partial)))
    # In proportion to each element, or the shares' rounding would swamp a small one.
    shares = shares + (1 - shares.sum(axes)) / np.prod(shares.shape[: len(axes)])
    if whole:
        shares = np.round(shares)
        shares[(0,) * len(axes)] += 1 - shares.sum(axes)
    shares = exact(array) * shares
    pieces = [
        shares[(*(mesh.coordinates(rank)[dim] for dim in spec.partial), *spec.slices(rank), ...)].astype(array.dtype)
        for rank in range(mesh.size)
    ]
    return tk.from_local(pieces, mesh, placements, requires_grad=True, device=device)


def assert_sharding_changes_nothing(function, *arrays, mesh=None, device="cpu", samples=40):
    """Values and gradients under a seeded sample of placements, against one device."""
    mesh = mesh or tk.Mesh({"a": 2, "b": 3})
    expected, noise = results_and_noise(function, *arrays, device=device)
    generator = np.random.default_rng(0)
    options = [every_placement(array.ndim, mesh) for array in arrays]
    for _ in range(samples):
        chosen = [each[generator.integers(len(each))] for each in options]
        inputs = [scattered(array, mesh, placements, device) for array, placements in zip(arrays, chosen, strict=True)]
        tk.seed(1)
        out, grads = values_and_gradients(function, inputs)
        try:
            assert all(value.grad is None or value.grad.placements == value.placements for value in inputs)
            assert_all_close([out, *(grad for grad in grads if grad is not None)], expected, noise)
        except AssertionError as error:
            error.add_note(f"placements: {chosen}")
            raise

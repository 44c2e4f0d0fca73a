import functools

import numpy as np
import pytest
from scipy import stats

import toolkit as tk
from tests.support import assert_close, every_placement, normal
from toolkit.core.context import Context
from toolkit.ops.random.op import random_op
from toolkit.philox import philox

DRAWS = {"rand": tk.rand, "randn": tk.randn, "randint": functools.partial(tk.randint, -3, 1000)}


def seeded(name, size, **options):
    tk.seed(2**40 + 5)
    return DRAWS[name](size, **options)


@np.errstate(over="ignore")
def block_of(seed, call, group, block=0):
    return list(map(int, philox(np.uint64(seed), call, np.uint64(group), block)))


def words(count, block=0):
    """Those of the first call after `seeded`."""
    return np.array([block_of(2**40 + 5, 0, group, block) for group in range(count // 4)], np.uint64).ravel()


def long_words(count):
    halves = np.stack([words(count).reshape(-1, 2, 2), words(count, 1).reshape(-1, 2, 2)], 1).reshape(-1, 2)
    return halves[:, 0] | halves[:, 1] << np.uint64(32)


def box_muller(first, second):
    return (np.sqrt(-2 * np.log(first)) * [np.cos(2 * np.pi * second), np.sin(2 * np.pi * second)]).T.ravel()


@pytest.mark.parametrize("dtype", [tk.float32, pytest.param(tk.float64, marks=pytest.mark.slow)], ids=str)
def test_the_values_follow_from_philox(device, dtype):
    if dtype == tk.float32:
        uniform, radii = (words(4200) >> 8) * 2.0**-24, ((words(4200).astype(dtype) + 0.5) * 2.0**-32).astype(float)
    else:
        uniform = (long_words(4200) >> 11) * 2.0**-53
        radii = 1 - uniform
    np.testing.assert_array_equal(seeded("rand", (4199,), dtype=dtype, device=device).numpy(), uniform[:-1])
    # Near a zero of the sine, the rounding of the angle counts: up to 2 pi last places, times the radius.
    terms = 2 * np.pi * np.sqrt(-2 * np.log(radii[::2])).repeat(2)
    found = seeded("randn", (4200,), dtype=dtype, device=device)
    assert_close(found, box_muller(radii[::2], uniform[1::2]), tolerance=0, terms=terms)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 1000), (-(2**63), 2**63 - 1), (2**62, 2**63)])
def test_whole_numbers_follow_from_philox(device, low, high):
    tk.seed(2**40 + 5)
    found = tk.randint(low, high, (40,), device=device)
    assert found.tolist() == [low + word % (high - low) for word in long_words(40).tolist()]


@pytest.mark.parametrize(("name", "law"), [("rand", stats.uniform), ("randn", stats.norm)])
def test_the_distribution(name, law):
    values = seeded(name, (200_000, 4), device="cpu").numpy().astype(float)
    assert stats.kstest(values.ravel(), law.cdf).pvalue > 0.01
    columns = np.concatenate([values, values**2], 1)
    assert np.abs(np.corrcoef(columns.T) * (1 - np.tile(np.eye(4), (2, 2)))).max() < 4 / np.sqrt(len(values))


@pytest.mark.parametrize("dtype", [tk.bfloat16, pytest.param(tk.float16, marks=pytest.mark.slow)], ids=str)
def test_rand_is_never_one(device, dtype):
    rounded = seeded("rand", (30_000,), device=device).numpy().astype(dtype)
    assert (rounded == 1).any()
    found = seeded("rand", (30_000,), dtype=dtype, device=device).numpy()
    np.testing.assert_array_equal(found, np.minimum(rounded, np.nextafter(dtype.type(1), dtype.type(0))))


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("size", [(3, 5, 7), (4, 2, 24), (), (0, 3)], ids=str)
def test_no_mesh_changes_the_values(device, name, size):
    whole, mesh = seeded(name, size, device=device).numpy(), tk.Mesh({"a": 2, "b": 3})
    for placements in every_placement(len(size), mesh):
        with tk.ledger() as log:
            found = seeded(name, size, device=device, mesh=mesh, placements=placements)
        assert (found.placements, log.bytes_per_device) == (placements, 0)
        np.testing.assert_array_equal(found.numpy(), whole, strict=True)


def test_a_shard_far_into_a_huge_tensor(device):
    """Only the last rank's launcher runs, on the last 4 of 2^40 elements."""
    mesh, key = tk.Mesh({"a": 2**19, "b": 2**19}), tk.tensor([7, 1], device=device)
    spec = tk.sharding.Spec((2**19, 2**21), mesh, [0, 1])
    out = tk.zeros(1, 4, device=device)
    ctx = Context(random_op, key._device, [None, spec], mesh.size - 1)
    random_op.launcher(key._device.family)(
        ctx, key._pieces[0], out._pieces[0], shape=spec.shape, dtype=out.dtype, distribution="uniform"
    )
    assert out.tolist() == [[(word >> 8) * 2.0**-24 for word in block_of(7, 1, 2**38 - 1)]]


def test_the_state_governs_each_call(device):
    first, state = seeded("rand", (8,), device=device).tolist(), tk.get_rng_state()
    second = tk.rand(8, device=device).tolist()
    tk.set_rng_state(state)
    assert tk.rand(8, device=device).tolist() == second != first


@pytest.mark.parametrize("mesh", [None, tk.Mesh({"a": 2})], ids=str)
@pytest.mark.parametrize("wrapper", ["trace", "graph", "recompute"])
def test_each_call_draws_afresh_and_backward_sees_the_same(device, wrapper, mesh):
    def noisy(x):
        return x * tk.randn_like(x) * tk.rand(6, device=device) * tk.randint(1, 9, (6,), device=device)

    def run(function):
        tk.seed(3)
        for _ in range(4):
            x = tk.ones(4, 6, device=device, mesh=mesh, placements=mesh and [tk.Shard(0)], requires_grad=True)
            out = function(x)
            out.sum().backward()
            yield out.tolist(), x.grad.tolist()

    wrapped = tk.recompute(noisy) if wrapper == "recompute" else tk.to_static(noisy, cuda_graph=wrapper == "graph")
    eager = list(run(noisy))
    assert list(run(wrapped)) == eager
    assert len({str(each) for each in eager}) == 4


def test_the_keywords():
    x = tk.shard(normal(4, 6, dtype=tk.float64), tk.Mesh({"a": 2}), [tk.Shard(1)], "meta")
    like = tk.rand_like(x, requires_grad=True)
    assert (like.spec, like.dtype, like.device, like.requires_grad) == (x.spec, x.dtype, "meta", True)
    assert tk.randn(2, 3).shape == tk.randn([2, 3]).shape == tk.randint(5, (2, 3)).shape == (2, 3)
    for drawn in (tk.randint(2, (99,)), tk.randint(2, size=(99,)), tk.randint(high=2, size=(99,), dtype=bool)):
        assert set(drawn.tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda: tk.rand(-1), ValueError, "size: got -1"),
        (lambda: tk.randn_like([1, 2]), TypeError, "dtype: got int64, wanted a floating-point one"),
        (lambda: tk.rand(2, generator=None), TypeError, "generator"),
        (lambda: tk.randint(0, 5), TypeError, "size: got None"),
        (lambda: tk.randint(3, 3, (1,)), ValueError, "wanted low < high"),
        (lambda: tk.randint(0.5, 3, (1,)), TypeError, "low: got 0.5"),
        (lambda: tk.randint(1000, (1,), dtype=tk.bfloat16), ValueError, "numbers that bfloat16 holds"),
    ],
)
def test_bad_arguments(formula, error, message):
    with pytest.raises(error, match=message):
        formula()

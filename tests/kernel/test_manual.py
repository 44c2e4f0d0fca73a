"""The examples of docs/kernels.md are a user's kernels, and must be as good as ours."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import toolkit as tk
from tests.support import FLOATS, assert_close, assert_matches_reference, leaves, normal, values_and_gradients
from toolkit.core import registry

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "kernels.md"
TEXT = PAGE.read_text("utf-8")
EXAMPLES = list(re.finditer(r"^```python\n(.*?)^```", TEXT, re.MULTILINE | re.DOTALL))
CODE = "\n".join(example[1] for example in EXAMPLES)


@pytest.fixture(scope="module")
def manual():
    namespace = {"__name__": "manual"}
    with mock.patch.object(registry, "ops", dict(registry.ops)):
        for example in EXAMPLES:
            exec(compile("\n" * TEXT.count("\n", 0, example.start(1)) + example[1], PAGE, "exec"), namespace)
        yield SimpleNamespace(**namespace)


def rms_norm_reference(x, scale):
    return x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5 * scale


def assert_lean(profile, dtype):
    for launch in profile.launches:
        assert (launch.assembly.spills, launch.assembly.stack) == (0, 0), launch.name
        assert dtype == tk.float64 or not re.search(r"^\s*[a-z][\w.]*\.f64\b", launch.ptx, re.MULTILINE), launch.name


def check_rms_norm(manual, shape, dtype):
    x, scale = normal(*shape, dtype=dtype), normal(shape[1], dtype=dtype, seed=1)
    with tk.emulator.profile(sanitize=True) as profile:
        assert_matches_reference(manual.rms_norm, rms_norm_reference, x, scale, device="emulator")
    assert_lean(profile, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((37, 760), tk.bfloat16),
        ((70, 1), tk.float16),
        ((9, 255), tk.float16),
        ((5, 1001), tk.float32),
        ((33, 1500), tk.float64),
    ],
    ids=str,
)
def test_rms_norm(manual, shape, dtype):
    check_rms_norm(manual, shape, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [8, 1024, 4099, 8192])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.may_spill
def test_rms_norm_at_other_widths(manual, columns, dtype):
    x, scale = normal(34, columns, dtype=dtype), normal(columns, dtype=dtype, seed=1)
    with tk.emulator.profile(sanitize=True):
        assert_matches_reference(manual.rms_norm, rms_norm_reference, x, scale, device="emulator")


@pytest.mark.parametrize("shape", [(0, 768), (3, 0)])
def test_rms_norm_of_nothing(manual, shape):
    inputs = leaves([normal(*shape, dtype=tk.bfloat16), normal(shape[1], dtype=tk.bfloat16)], "emulator")
    out, (x_grad, scale_grad) = values_and_gradients(manual.rms_norm, inputs)
    assert out.shape == x_grad.shape == shape and scale_grad.tolist() == [0] * shape[1]


@pytest.mark.parametrize(
    ("dtype", "columns"),
    [(tk.bfloat16, 768), (tk.float64, 1500), *(pytest.param(each, 4096, marks=pytest.mark.slow) for each in FLOATS)],
    ids=str,
)
def test_rms_norm_traffic(manual, dtype, columns):
    x = normal(128, columns, dtype=dtype)
    with tk.emulator.profile() as profile:
        values_and_gradients(manual.rms_norm, leaves([x, x[0]], "emulator"))
    for names, arrays in (["forward"], 2), (["backward", "sum_partials"], 3):
        counts = sum((profile.kernels[name].counts for name in names[1:]), profile.kernels[names[0]].counts)
        assert arrays * x.nbytes <= counts.global_bytes <= counts.sector_bytes <= 1.15 * arrays * x.nbytes
        assert counts.wide_share >= 0.9


def test_rms_norm_shards(manual):
    x, mesh = normal(6, 1001), tk.Mesh({"dp": 2})
    whole, expected = values_and_gradients(manual.rms_norm, leaves([x, x[0]], "emulator"))
    split = [tk.shard(x, mesh, [tk.Shard(0)], "emulator", requires_grad=True), *leaves([x[0]], "emulator")]
    out, grads = values_and_gradients(manual.rms_norm, split)
    assert_close(out, whole, tolerance=0)
    assert_close(grads[0], expected[0], tolerance=0)
    np.testing.assert_allclose(grads[1], expected[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("card", "dtype", "sizes"),
    [
        ("sm_80", tk.float16, (130, 261, 75)),
        ("sm_80", tk.float16, (1, 8, 1)),
        ("sm_80", tk.float16, (3, 0, 8)),
        ("sm_90", tk.bfloat16, (256, 256, 256)),
        ("sm_75", tk.float16, (130, 100, 136)),
    ],
    ids=str,
)
def test_matmul(manual, card, dtype, sizes):
    # Small integers, so that every sum is exact and only the last rounding remains.
    a, b = (np.random.default_rng(0).integers(-4, 5, shape).astype(dtype) for shape in (sizes[:2], sizes[1:]))
    with tk.emulator.profile(sanitize=True) as profile:
        c = manual.matmul(*(tk.tensor(each, device=f"emulator:{card}") for each in (a, b)))
    assert_close(c.numpy(), (a.astype(float) @ b.astype(float)).astype(dtype), tolerance=0)
    launch = profile.launches[-1]
    assert "mma.sync" in launch.ptx and ("cp.async.wait_group 1" in launch.ptx) == (card != "sm_75")
    assert_lean(profile, dtype)
    if sizes == (256, 256, 256):
        assert launch.counts.wide_share == 1 and launch.counts.wavefront_ratio <= 1.1


def test_a_users_random_op_follows_the_seed_and_ignores_the_mesh(manual):
    def draw(x):
        return manual.bernoulli(x, tk.random_key("emulator")).numpy()

    x = tk.full([1000], 0.5, device="emulator")
    tk.seed(3)
    first, second = draw(x), draw(x)
    tk.seed(3)
    assert (draw(tk.shard(x, tk.Mesh({"dp": 3}), [tk.Shard(0)])) == first).all() and (first != second).any()


def test_a_users_kernel_reports_a_bad_value(manual):
    with pytest.raises(ValueError, match="got a negative number at index 2, wanted probabilities"):
        manual.bernoulli(tk.tensor([0.5, 0.5, -1.0], device="emulator"), tk.random_key("emulator"))


@pytest.mark.parametrize("kernels", ["rms_norm_kernels", "matmul_kernel"])
def test_the_kernels_and_their_launchers_take_under_60_lines(kernels):
    (code,) = [example[1] for example in EXAMPLES if f"def {kernels}(" in example[1]]
    assert "ctx.launch(" in code and len(code.splitlines()) < 60


def attributes_of(name, code):
    nodes = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)]
    return {node.attr for node in nodes if getattr(node.value, "id", None) == name}


def test_the_examples_use_only_public_names():
    imports = re.findall(r"^ *(?:from|import) toolkit.*", CODE, re.MULTILINE)
    assert imports == ["import toolkit as tk", "from toolkit import kernel as K"]
    assert attributes_of("K", CODE) <= set(tk.kernel.__all__) and attributes_of("tk", CODE) <= set(tk.__all__)
    assert not re.search(r"\._", CODE)


def test_every_name_is_in_the_reference_tables():
    first_cells = re.findall(r"^\|([^|]*)\|", TEXT[TEXT.index("## Reference") :], re.MULTILINE)
    named = set(re.findall(r"`(\w+)", " ".join(first_cells))) | {"RowLayout"}
    assert named == set(tk.kernel.__all__)
    members = {name for name in dir(tk.kernel.row_layout(8, tk.float32)) if name[0] != "_"}
    assert members - set(re.findall(r"`\.(\w+)", " ".join(first_cells))) <= {"rows_of_team"}


def test_every_name_is_used_by_a_test_or_an_example():
    tests = [path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py") if "misuse" not in path.name]
    assert set(tk.kernel.__all__) - attributes_of("K", "\n".join([CODE, *tests])) == set()

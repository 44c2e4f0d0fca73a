"""The disk cache across processes: nothing is compiled twice, and nothing stale is served."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numba
import pytest

import toolkit as tk
from toolkit.devices import device_problem
from toolkit.jit.fingerprint import describe_types, kernel_key

ROOT = Path(__file__).parents[2]
# Machine code comes only from these three, and from Numba's own compiles.
SECOND_PROCESS = """
import contextlib, sys
from unittest import mock
import numpy as np
from numba.core import event
import toolkit as tk
from toolkit.emulator import native
from toolkit.jit import compiler

device, compiles = sys.argv[1], []
for owner, name in (compiler, "_compile"), (compiler, "_assemble"), (native._Jit, "compile"):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, real=real, name=name: compiles.append(name) or real(*args))
machine = contextlib.nullcontext()
if device == "cuda" and tk.devices.device_problem("cuda"):
    from tests.devices.fake_gpu import fake_gpu
    machine = fake_gpu()
with machine, event.install_recorder("numba:compile") as recorded:
    x = tk.tensor(np.ones((2, 8), np.float32), device=device, requires_grad=True)
    tk.ops.softmax(x * 2).backward(np.ones((2, 8), np.float32))
    assert x.grad.tolist() == [[0] * 8] * 2
print(len(compiles) + len(recorded.buffer))
"""
LIBRARY = """
import operator
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, overload, type_callable
from toolkit.simd.jit import inline
from counter_type import Counter

STEP = 1

@inline
def helper(x):
    return x + STEP + 10

def stub(x):
    pass

overload(stub)(lambda x: lambda x: x + 100)

@intrinsic
def counter(typing_context):
    return Counter()(), lambda context, builder, signature, arguments: ir.IntType(64)(0)

type_callable(operator.neg)(lambda context: lambda value: types.int64 if isinstance(value, Counter) else None)
lower_builtin(operator.neg, Counter)(lambda context, builder, signature, arguments: ir.IntType(64)(1000))

def unrelated():
    return 5
"""
COUNTER_TYPE = """
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

class Counter(types.Type):
    def __init__(self):
        super().__init__("Counter")

@register_model(Counter)
class Model(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, ir.IntType(64))
"""
KERNEL = """
import library
from toolkit.simd.jit import kernel

@kernel
def total(x):
    return library.stub(library.helper(x)) + -library.counter()
"""
KEYS = """
from toolkit.jit.fingerprint import kernel_key
from toolkit.ops.attention.cpu_forward import attend
from toolkit.ops.embedding.cpu import look_up
from toolkit.ops.matmul.cpu import _blocks
for name in "attend", "look_up", "_blocks":
    print(name, kernel_key(globals()[name]))
"""
# An inlined helper, a called one, a constant of an intrinsic, and what an intrinsic emits its code with.
SIMD_EDITS = [
    ("rows.py", "later_row * source.shape[1] + column", "later_row * source.shape[1] - column", {"look_up"}),
    ("tiles.py", "(count + multiple - 1)", "(count + multiple - 2)", {"attend", "_blocks"}),
    ("vectors.py", "_LN2_LOW = 1.4", "_LN2_LOW = 1.5", {"attend"}),
    ("types.py", "[index], inbounds=True", "[index], inbounds=False", {"attend", "look_up", "_blocks"}),
]


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | variables
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("name", ["cpu", "emulator", "cuda"])
def test_a_second_process_compiles_nothing(name):
    if name != "cpu" and (problem := device_problem("emulator")):
        pytest.skip(problem)
    python("-c", SECOND_PROCESS, name)
    assert python("-c", SECOND_PROCESS, name, PYTHONHASHSEED="7") == "0"


@pytest.fixture
def edited(tmp_path):
    """Runs the kernel in a new process, with one edit to its library. Gives the result and the number of compiles."""
    (tmp_path / "counter_type.py").write_text(COUNTER_TYPE)
    (tmp_path / "kernels.py").write_text(KERNEL)
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from kernels import total; "
    script += "print(total(0), len(total.stats.cache_misses))"

    def run(old="", new=""):
        (tmp_path / "library.py").write_text(LIBRARY.replace(old, new))
        return python("-c", script, TOOLKIT_CACHE_DIR=str(tmp_path / "cache"))

    assert run() == "1111 1"
    return run


def test_a_cpu_kernel_follows_what_it_reaches_in_other_modules_and_nothing_else(edited):
    assert edited("return 5", "return 6") == "1111 0"
    assert edited("STEP + 10", "STEP + 20") == "1121 1"
    assert edited("(1000)", "(2000)") == "2111 1"


@pytest.mark.slow
def test_a_cpu_kernel_follows_constants_overloads_and_typers(edited):
    assert edited("STEP = 1", "STEP = 2") == "1112 1"
    assert edited("x + 100", "x + 200") == "1211 1"
    assert edited("isinstance(value, Counter)", "type(value) is Counter") == "1111 1"


def test_an_edit_to_the_simd_library_changes_the_keys_of_the_kernels_that_reach_it(tmp_path):
    shutil.copytree(ROOT / "toolkit", tmp_path / "toolkit", ignore=shutil.ignore_patterns("__pycache__"))
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + KEYS

    def keys():
        return dict(line.split() for line in python("-c", script).splitlines())

    before = keys()
    assert "None" not in before.values()
    for file, old, new, reached in SIMD_EDITS:
        path = tmp_path / "toolkit" / "simd" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        after = keys()
        assert {name for name in after if after[name] != before[name]} == reached, (file, old)
        before = after


def test_the_toolkits_cpu_kernels_can_be_cached_and_the_quick_key_is_the_key():
    files = sorted(Path(tk.ops.__file__).parent.rglob("cpu*.py"))
    modules = [importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts)) for file in files]
    kernels = [each for module in modules for each in vars(module).values() if numba.extending.is_jitted(each)]
    keys = [kernel_key(each) for each in kernels]
    assert keys and None not in keys
    assert keys == [kernel_key(each, reuse=True) for each in kernels]


def test_the_order_of_a_named_tuples_fields_is_part_of_the_key():
    def describe(*names):
        return describe_types([numba.typeof((NamedTuple("Size", [(name, int) for name in names])(1, 2),))])

    assert describe("rows", "columns") == describe("rows", "columns") != describe("columns", "rows")

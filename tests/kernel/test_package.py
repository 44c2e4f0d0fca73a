"""How `tk.kernel` loads and is cached, and that our own ops get no more from it than a user does."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import toolkit as tk

PACKAGE = Path(tk.__file__).parent
USERS_SCRIPT = """
import sys
import numpy as np
from numba import cuda
import toolkit as tk
from toolkit.jit import compiler

compiles, real = [], compiler._compile
compiler._compile = lambda kernel, *rest: compiles.append(kernel.__name__) or real(kernel, *rest)

@cuda.jit
def first_use(x):
    tk.kernel.store(x, 0, tk.kernel.maximum(tk.kernel.load(x, 0), 3))

x = np.ones((1, 8), tk.bfloat16)
assert "toolkit.kernel" not in sys.modules
tk.emulator.launch(first_use, 1, 1, x)

from toolkit import kernel as K
layout, smem = K.row_layout(8, x.dtype), K.SharedStorage(ring=K.Ring(2, K.SharedTile(int(sys.argv[1]), 8, x.dtype)))

@cuda.jit
def closes_over(x):
    for row in layout.rows(1):
        layout.store(x, row, layout.load(x) * smem.ring[0][0].rows)

tk.emulator.launch(closes_over, 1, layout.block, x)
print(float(x[0, 0]), *compiles)
"""


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    return result.stdout.strip() or result.stderr


def test_our_ops_import_only_exported_names():
    imported = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if PACKAGE / "kernel" not in path.parents else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported += [(path, prefix + alias.name) for alias in node.names]
    found = {(path, name) for path, name in imported if name.startswith("toolkit.kernel.")}
    assert len(found) > 100
    assert [(path, name) for path, name in found if name.split(".", 2)[2] not in tk.kernel.__all__] == []


def test_a_second_process_compiles_only_what_has_changed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(USERS_SCRIPT)
    assert python(script, "2") == "6.0 first_use closes_over"
    assert python(script, "2") == "6.0"
    assert python(script, "4") == "12.0 closes_over"


def test_without_numba_cuda_only_using_a_name_fails():
    code = "import sys; sys.modules['numba_cuda'] = None; from toolkit import kernel; from toolkit.kernel import load"
    assert "ImportError: tk.kernel.load is not available: numba-cuda" in python("-c", code).splitlines()[-1]

"""Kernels choose their vectors and tiles by the target, so each kind of target gets a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

from toolkit.simd import types as simd_types

# LLVM splits vectors that are wider than the registers, so any processor can run the tiles of AVX-512 and NEON.
SCRIPT = """
import sys
from toolkit.simd import types as simd_types
if sys.argv[1] == "tiles":
    assert "toolkit.simd.vectors" not in sys.modules
    simd_types.VECTOR_BYTES, simd_types.REGISTERS = int(sys.argv[2]), 32
assert simd_types.VECTOR_BYTES == int(sys.argv[2])
import tests.conftest  # seeds hypothesis
from tests.ops import test_attention, test_embedding, test_layer_norm, test_matmul, test_moe_gate_dispatch
test_matmul.test_any_product_on_cpu()
test_attention.test_any_problem_on_cpu()
test_layer_norm.test_random_shapes_on_the_cpu()
test_embedding.test_any_sizes_match_the_reference("cpu")
test_moe_gate_dispatch.test_any_sizes_match_the_reference("cpu")
"""


def check_target(tmp_path, mode, vector_bytes, **variables):
    environment = os.environ | variables | {"TOOLKIT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, mode, str(vector_bytes)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
@pytest.mark.parametrize(("cpu_name", "vector_bytes"), [("generic", 16), ("haswell", 32)])
def test_compiled_for_an_older_processor(tmp_path, cpu_name, vector_bytes):
    if vector_bytes > simd_types.VECTOR_BYTES:
        pytest.skip(f"this processor cannot run code for {cpu_name}")
    check_target(tmp_path, "target", vector_bytes, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES="")


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [16, 64], ids=["neon", "avx512"])
def test_tiles_for_32_registers(tmp_path, vector_bytes):
    check_target(tmp_path, "tiles", vector_bytes)

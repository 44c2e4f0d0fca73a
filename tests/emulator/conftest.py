"""Tests written in PTX run anywhere. Those that import numba.cuda need NVIDIA's compiler."""

from toolkit.jit.compiler import missing_compiler

NEED_COMPILER = [
    "test_faults.py",
    "test_global_races.py",
    "test_hopper_kernels.py",
    "test_launch.py",
    "test_profile.py",
    "test_registers.py",
    "test_undefined_values.py",
    "test_user_kernels.py",
]

collect_ignore = NEED_COMPILER if missing_compiler() else []

"""Tests written in PTX run anywhere. Those that import numba.cuda need NVIDIA's compiler."""

from toolkit.emulator.compiler import missing_compiler

NEED_COMPILER = ["test_compiler.py", "test_faults.py", "test_launch.py", "test_profile.py", "test_user_kernels.py"]

collect_ignore = NEED_COMPILER if missing_compiler() else []

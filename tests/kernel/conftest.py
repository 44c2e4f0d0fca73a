"""These tests compile kernels, so they need NVIDIA's compiler."""

from toolkit.jit.compiler import missing_compiler

collect_ignore_glob = ["test_*.py"] if missing_compiler() else []

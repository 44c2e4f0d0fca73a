from tests.ops.conftest import _sanitize_and_assemble  # noqa: F401

"""The table of ops. Each module here holds ``ROWS = [Row(...), ...]``; `tests/ops/row.py` says what a row is.

tests/ops/test_table.py runs every row through the value, gradient, sharding, rule, trace and sanitizer tests, and
tests/peers/test_table.py holds it to PyTorch. Pick rows with ``-k NAME``.
"""

import importlib
import pkgutil


def load():
    """Every row, by ``family/name``."""
    rows = {}
    for family in pkgutil.iter_modules(__path__):
        for row in importlib.import_module(f"{__name__}.{family.name}").ROWS:
            assert rows.setdefault(f"{family.name}/{row.name}", row) is row, f"two rows are named {row.name!r}"
    return rows

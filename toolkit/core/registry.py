"""The ops by name, for `tk.rule` and the checks."""

from __future__ import annotations

import warnings
from typing import Any

ops: dict[str, Any] = {}
_taken_twice: set[str] = set()
has_every_builtin = False
"""Set once `toolkit.ops` is imported. Any later op is a user's."""


def register(op: Any) -> None:
    """A user's op replaces their earlier one of that name, as when a notebook cell is run again, but none of ours."""
    if op.name in ops and not ops[op.name].is_users:
        _taken_twice.add(op.name)
    else:
        ops[op.name] = op


def find(name: str) -> Any:
    if name not in ops:
        raise ValueError(f"name: got {name!r}, wanted one of {', '.join(sorted(ops))}")
    if name in _taken_twice:
        warnings.warn(
            f"name: {name!r} means the built-in op; for your own of that name, pass the op itself", stacklevel=3
        )
    return ops[name]

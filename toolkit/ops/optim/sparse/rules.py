"""Every device gets all the slots, and skips those whose rows it does not hold."""

from __future__ import annotations

from typing import Any

from toolkit.core.selected_rows import columns_only
from toolkit.ops.optim.dense import rules as dense
from toolkit.sharding import Spec
from toolkit.sharding.spec import replicated


def update(*inputs: Any, **attrs: Any) -> tuple[list[Spec | None], list[Spec]]:
    learning_rate, step, parameter, grad, *state, rows = inputs
    placed, _ = dense.update(learning_rate, step, parameter, *state)
    return [*placed[:3], columns_only(parameter, grad.shape), *placed[3:], replicated(rows.shape, parameter.mesh)], []

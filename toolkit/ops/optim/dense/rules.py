"""The parameter decides: its gradient is brought to where it is."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec
from toolkit.sharding.spec import replicated


def update(*inputs: Spec | None, **attrs: Any) -> tuple[list[Spec | None], list[Spec]]:
    """For inputs that are the learning rate, the step count or None, the parameter, and tensors shaped like it."""
    learning_rate, step, parameter, *others = inputs
    assert parameter is not None
    settings = [spec and replicated(spec.shape, parameter.mesh) for spec in (learning_rate, step)]
    return [*settings, *(spec and parameter.reduced() for spec in (parameter, *others))], []

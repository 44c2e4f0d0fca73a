"""`Context`: what a launcher gets besides its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from toolkit.devices.arrays import Array
from toolkit.sharding.spec import Shape, Spec

if TYPE_CHECKING:
    from toolkit.core.op import Op
    from toolkit.jit.target import Target


class Context:
    """The device, and where one rank's arrays lie in the global tensors.

    A launcher does all its work through `launch` (CUDA), or `parallel` and `run` (cpu), so that it can be replayed.
    """

    def __init__(self, op: Op, device: Any, specs: Sequence[Spec | None], rank: int, allow_tf32: bool = False) -> None:
        self.op, self.device, self.rank = op, device, rank
        self.allow_tf32 = allow_tf32
        """Whether `set_float32_matmul_precision` allowed TF32 when the op was called: for `has_tensor_cores`."""
        named = {name: spec for name, spec in zip(op.arguments, specs, strict=True) if spec is not None}
        self._shapes = {name: spec.shape for name, spec in named.items()}
        self._offsets = {name: spec.region(rank)[0] for name, spec in named.items()}
        self.reports_errors = False

    def global_shape(self, name: str) -> Shape:
        """The whole tensor's shape, for the input or output of that name."""
        return self._shapes[name]

    def offset(self, name: str) -> Shape:
        """Where this rank's block of that input or output starts, on each axis."""
        return self._offsets[name]

    @property
    def errors(self) -> Array:
        """The error record, for kernels that report bad values or must not write while it is set."""
        self.reports_errors = True
        return self.device.errors

    @property
    def compute_capability(self) -> tuple[int, int]:
        return self.device.compute_capability

    @property
    def target(self) -> Target:
        """The GPU's architecture, multiprocessor count and limits, for a CUDA launcher."""
        return self.device.target

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        return self.device.empty(tuple(shape), np.dtype(dtype))

    def zeros(self, shape: Sequence[int], dtype: Any) -> Array:
        return self.device.zeros(shape, dtype)

    def fill(self, array: Array, value: float) -> None:
        self.device.fill(array, value)

    @property
    def launch(self) -> Callable[..., None]:
        """``launch(kernel, grid, block, *args, shared_bytes=0)`` starts a `@cuda.jit` kernel, if it has blocks."""
        return self.device.launch

    def parallel(self, kernel: Callable[..., None], count: int, *args: Any, cost: int) -> None:
        """Call ``kernel(start, stop, *args)`` over ``range(count)``, on threads if `cost` operations are worth it."""
        self.device.parallel(kernel, count, *args, cost=cost)

    def run(self, kernel: Callable[..., Any], *args: Any) -> None:
        """Call a cpu kernel once."""
        self.device.run(kernel, *args)

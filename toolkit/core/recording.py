"""The seam through which `toolkit.program` sees a call, so that `core` need not import it.

While a recorder is set, nothing runs. Results are made without pieces, and the recorder notes how to compute them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

if TYPE_CHECKING:
    from toolkit.comm.ledger import Cause
    from toolkit.core.planning import Plan
    from toolkit.core.tensor import Tensor
    from toolkit.sharding.reshard import Step


class Recorder(Protocol):
    outside_nodes: Container[Any]
    """The tape nodes that are older than the trace and that its inputs come from."""

    def op(self, plan: Plan, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]) -> None: ...

    def reshard(self, step: Step, cause: Cause, source: Tensor, moved: Tensor) -> None: ...

    def call(self, name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        """Note that ``function(*inputs)`` gives `result`, and return that."""

    def constant(self, data: Tensor) -> Tensor:
        """A stand-in for a fresh copy of `data`, which came from the host."""

    def reshards_of(self, source: Tensor) -> dict[Any, Any]:
        """The trace's own cache of resharded copies."""

    def read_grad(self, owner: Tensor) -> Any: ...

    def write_grad(self, owner: Tensor, grad: Any) -> None: ...

    def refuse(self, action: str, advice: str) -> NoReturn:
        """Raise an error that points at the user's line."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)

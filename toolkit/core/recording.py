"""The seams through which `toolkit.program` sees a call, so that `core` need not import it.

While a recorder is set, nothing runs. Results are made without pieces, and the recorder notes how to compute them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

if TYPE_CHECKING:
    from toolkit.comm.ledger import Cause
    from toolkit.core.call import Saved
    from toolkit.core.planning import Plan
    from toolkit.core.tensor import Tensor
    from toolkit.sharding.exchange import Exchange
    from toolkit.sharding.reshard import Step
    from toolkit.sharding.routes import Route


class Recorder(Protocol):
    outside_nodes: Container[Any]
    """The tape nodes that are older than the trace and that its inputs come from."""

    def op(self, plan: Plan, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]) -> None: ...

    def reshard(self, step: Step | Route, cause: Cause, source: Tensor, moved: Tensor) -> None: ...

    def exchange(self, route: Exchange, cause: Cause, rows: Tensor, counts: Tensor, moved: Tensor) -> None: ...

    def call(self, name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        """Note that ``function(*inputs)`` gives `result`, and return that."""

    def constant(self, data: Tensor) -> Tensor:
        """A stand-in for a fresh copy of `data`, which came from the host."""

    def reshards_of(self, source: Tensor) -> dict[Any, Any]:
        """The trace's own cache of resharded copies."""

    def read_grad(self, owner: Tensor) -> Any: ...

    def write_grad(self, owner: Tensor, grad: Any) -> None: ...

    def read_setting(self, owner: Any, name: str) -> Any:
        """An attribute that is `_untraced` unless the function itself reads it."""

    def write_setting(self, owner: Any, name: str, value: Any) -> None:
        """Have each call set that attribute."""

    def cannot_watch(self, source: str) -> None:
        """Note that the function reads from `source`, so that the trace serves this call alone."""

    def refuse(self, action: str, advice: str) -> NoReturn:
        """Raise an error that points at the user's line."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class ReplayLog(Protocol):
    """Follows the steps of a recomputed block, whether they run or are traced."""

    started: int
    outer: ReplayLog | None

    def before_write(self, written: Sequence[Tensor], is_repeated: bool) -> None: ...

    def add(
        self, run: Callable[..., Sequence[Any]], inputs: Sequence[Any], outputs: Sequence[Any], written: Sequence[Any]
    ) -> None:
        """Note that ``run(*inputs)`` gave `outputs`."""

    def adopt(self, saved: Iterable[Saved | None]) -> None:
        """Drop those of these values that the block made, once it ends."""

    def restore(self) -> bool:
        """Bring the dropped values back, until `release`. False while the block's forward is still running."""

    def release(self) -> None: ...


replay_log: ContextVar[ReplayLog | None] = ContextVar("replay_log", default=None)


def note_step(run: Callable[[Tensor], Tensor], source: Tensor, result: Tensor) -> Tensor:
    """Tell a recomputed block of a step that is not an op. Returns `result`."""
    if log := replay_log.get():
        log.add(lambda again: [run(again)], [source], [result], ())
    return result

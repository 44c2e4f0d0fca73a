"""Traced programs: `to_static`, and the pieces that it is made of."""

from toolkit.program.completion import complete
from toolkit.program.executor import executor_cache
from toolkit.program.graphs import GraphAttrs, GraphState
from toolkit.program.legacy import legacy_run_program, legacy_run_program_grad
from toolkit.program.program import Program, Step, Value
from toolkit.program.recorder import TraceError
from toolkit.program.run import require_any_grad, run_program, run_program_grad
from toolkit.program.scope import Scope, ScopePool, gc_scope
from toolkit.program.trace import Trace

__all__ = [
    "GraphAttrs",
    "GraphState",
    "Program",
    "Scope",
    "ScopePool",
    "Step",
    "Trace",
    "TraceError",
    "Value",
    "complete",
    "executor_cache",
    "gc_scope",
    "legacy_run_program",
    "legacy_run_program_grad",
    "require_any_grad",
    "run_program",
    "run_program_grad",
]


def __dir__() -> list[str]:
    return __all__

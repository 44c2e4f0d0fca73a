"""Lists variants, forces one, and shows which ran."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from toolkit import interrupts
from toolkit.core.variants import Variants, families, using
from toolkit.jit.compiler import missing_compiler

BUILT_IN = ("toolkit.ops.matmul.variants", "toolkit.ops.matmul.grouped.variants", "toolkit.ops.attention.variants")


def load_families() -> dict[str, Variants]:
    """Ours are declared beside their kernels, which are imported only when they are needed."""
    if problem := missing_compiler():
        raise ImportError(problem)
    for module in BUILT_IN:
        interrupts.import_module(module)
    return families


def variants() -> dict[str, list[str]]:
    """The names of each family's variants, for every card. The first is the default."""
    return {name: list(family.variants) for name, family in load_families().items()}


@contextlib.contextmanager
def use(**forced: str | Sequence[str]) -> Iterator[Counter[tuple[str, str]]]:
    """``with use(matmul="portable") as ran`` forces a variant; `ran` counts the calls of each ``(family, variant)``.

    A call that the variant does not support raises ValueError. Of a list, each call takes the first that supports it.
    A forced variant runs whether or not it has passed on this card. The block holds for all threads, but not for a
    graph that was captured before it.
    """
    load_families()
    with using(forced) as block:
        yield block.ran

"""Several CUDA launchers for one job, and the choice between them at each call."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from toolkit import interrupts
from toolkit.core import rankings
from toolkit.core.context import Context
from toolkit.dtypes import float32
from toolkit.jit.target import Target
from toolkit.machine import place_on_machine

families: dict[str, Variants] = {}
"""By name. As with ops, a later one replaces its namesake."""


def _always(*args: Any, **attrs: Any) -> bool:
    return True


def has_wgmma(target: Target) -> bool:
    return target.has_wgmma


class Variant(NamedTuple):
    """One way to do a job. A function may be given as ``"module:function"``, which is imported when it is needed."""

    name: str
    launcher: Callable[..., None] | str
    supports: Callable[..., bool] | str = _always
    """Gets the launcher's arguments, and says whether it takes those dtypes, shapes and attributes."""
    can_hang: bool = False
    """True of kernels that wait for barriers in memory: a mistake in one stalls the GPU, where others only miscount."""
    runs_on: Callable[[Target], bool] = _always
    """Asked first, so a variant for another card is never imported."""


class Sample(NamedTuple):
    """A call on which the tuner checks a family's variants, and times them."""

    name: str
    function: Callable[..., Any]
    """Takes tensors, reaches the family through some op, and gives a tensor or a tuple of them."""
    inputs: Sequence[Any]
    """A shape stands for normal random values of `dtype`; an array is taken as it is."""
    dtype: Any = float32
    is_timed: bool = True
    """If so, all its calls of the family must be of one kind, whose winner it decides. If not, it is only a test."""
    backward: bool = False
    """Whether the random inputs' gradients are checked too. Then it is the backward pass that is timed."""
    flops: int = 0
    peer: Callable[..., Any] | None = None
    """``peer(torch, *tensors)`` does the same in PyTorch, for the table."""


class _Loaded(NamedTuple):
    name: str
    launcher: Callable[..., None]
    supports: Callable[..., bool]


class _Choices(NamedTuple):
    """What a family tries before its default, on one device."""

    by_kind: dict[str, list[_Loaded]]
    always: list[_Loaded]
    unproven: list[_Loaded]  # only asked whether they would have served


class _Use(NamedTuple):
    forced: dict[str, tuple[str, ...]]
    ran: Counter[tuple[str, str]]
    kinds: set[tuple[str, str]]


class UnsupportedCallError(ValueError):
    """None of the variants that were asked for by name takes this call."""


# Not context variables: a graph is captured in a fresh context, and PyTorch runs backward passes on its own threads.
_uses: list[_Use] = []
_advised: weakref.WeakSet[Any] = weakref.WeakSet()


def resolve(function: Any) -> Any:
    if not isinstance(function, str):
        return function
    module, name = function.split(":")
    return getattr(interrupts.import_module(module), name)


class Variants:
    """A family of launchers with one signature. It is a launcher itself: give it to an `Op` as `cuda`.

    variants
        The first is the default: it takes every call on every card, and the tuner checks the others against it.
    ``kind(ctx, *arrays, **attrs)``
        A short text. Calls with the same one share a winner. By default all calls are of one kind.
    samples()
        Each `Sample` that the tuner runs.
    """

    def __init__(
        self,
        name: str,
        variants: Sequence[Variant],
        kind: Callable[..., str] | None = None,
        samples: Callable[[], Iterable[Sample]] | str | None = None,
    ) -> None:
        self.name, self.kind, self.samples = name, kind or (lambda *args, **attrs: "any"), samples
        self.variants = {variant.name: variant for variant in variants}
        if not variants or len(self.variants) != len(variants):
            names = [variant.name for variant in variants]
            raise ValueError(f"variants: got the names {names}, wanted at least one, and none twice")
        self.default = variants[0]
        if self.default != Variant(self.default.name, self.default.launcher):
            raise ValueError(
                f"variants: the first, {self.default.name!r}, is the default, which serves every call untested; "
                "wanted it with no `supports`, `can_hang` or `runs_on`"
            )
        self.module: str = sys._getframe(1).f_globals.get("__name__", "__main__")
        """Where it is declared, which the tuner's child process imports."""
        self._loaded: dict[str, _Loaded] = {}
        self._choices: weakref.WeakKeyDictionary[Any, _Choices] = weakref.WeakKeyDictionary()
        families[name] = self

    def __call__(self, ctx: Context, *arrays: Any, **attrs: Any) -> None:
        chosen = (_uses and self._forced(ctx, arrays, attrs)) or self._choose(ctx, arrays, attrs)
        for use in _uses:
            use.ran[self.name, chosen.name] += 1
            use.kinds.add((self.name, self.kind(ctx, *arrays, **attrs)))
        chosen.launcher(ctx, *arrays, **attrs)

    def _load(self, name: str) -> _Loaded:
        if name not in self._loaded:
            variant = self.variants[name]
            self._loaded[name] = _Loaded(name, resolve(variant.launcher), resolve(variant.supports))
        return self._loaded[name]

    def _choose(self, ctx: Context, arrays: tuple[Any, ...], attrs: dict[str, Any]) -> _Loaded:
        device = ctx.device
        if (choices := self._choices.get(device)) is None:
            choices = self._choices[device] = self._find_choices(device)
        ranked = choices.by_kind.get(self.kind(ctx, *arrays, **attrs), ()) if choices.by_kind else choices.always
        for variant in ranked:
            if variant.supports(ctx, *arrays, **attrs):
                return variant
        for variant in choices.unproven:
            if device not in _advised and variant.supports(ctx, *arrays, **attrs):
                self._advise(device, ctx.op.is_users)
        return self._load(self.default.name)

    def _find_choices(self, device: Any) -> _Choices:
        guarded = [name for name, each in self.variants.items() if each.can_hang and each.runs_on(device.target)]
        if device.card is None:  # the emulator reports a deadlock, and has no times to go by
            return _Choices({}, list(map(self._load, guarded)), [])
        found = rankings.read(device, self.name, self.modules(), self.variants)
        if found is None:
            return _Choices({}, [], list(map(self._load, guarded)))
        return _Choices({kind: list(map(self._load, names)) for kind, names in found.items()}, [], [])

    def _advise(self, device: Any, is_users: bool) -> None:
        _advised.add(device)
        if sys.stderr and not (place_on_machine() or (0,))[0]:
            argument = f" --module {self.module}" if is_users else ""
            print(
                f"{self.name} has kernels for the {device.card} that stay unused until they pass a test on it: "
                f"run `python -m toolkit tune{argument}`.",
                file=sys.stderr,
            )

    def _forced(self, ctx: Context, arrays: tuple[Any, ...], attrs: dict[str, Any]) -> _Loaded | None:
        names = next((use.forced[self.name] for use in reversed(_uses) if self.name in use.forced), None)
        if names is None:
            return None
        for name in names:
            if self.variants[name].runs_on(ctx.target) and self._load(name).supports(ctx, *arrays, **attrs):
                return self._load(name)
        shapes = ", ".join(f"{each.dtype}{list(each.shape)}" for each in arrays if hasattr(each, "shape"))
        raise UnsupportedCallError(
            f"{self.name}: {' or '.join(map(repr, names))} was asked for, but does not support this call on "
            f"{ctx.target.architecture} ({shapes}); to use it only where it can, ask for {[*names, self.default.name]}"
        )

    def modules(self) -> list[str]:
        """Those that hold its code. None is imported for this."""
        functions = [function for each in self.variants.values() for function in (each.launcher, each.supports)]
        return sorted({self.module, *filter(None, map(_module_of, functions))})

    def forget_choices(self) -> None:
        self._choices.clear()

    def __repr__(self) -> str:
        return f"Variants({self.name}: {', '.join(self.variants)})"


def _module_of(function: Any) -> str | None:
    if isinstance(function, str):
        return function.partition(":")[0]
    return getattr(getattr(function, "func", function), "__module__", None)


def find_family(name: str) -> Variants:
    if name not in families:
        raise ValueError(f"family: got {name!r}, wanted one of {', '.join(sorted(families))}")
    return families[name]


@contextlib.contextmanager
def using(forced: dict[str, str | Sequence[str]]) -> Iterator[_Use]:
    use = _Use({}, Counter(), set())
    for family, given in forced.items():
        names, known = tuple(given) if isinstance(given, list | tuple) else (given,), find_family(family).variants
        if not names or not all(isinstance(name, str) and name in known for name in names):
            raise ValueError(f"{family}: got {given!r}, wanted one of {', '.join(known)}, or a list of them")
        use.forced[family] = names  # type: ignore[assignment]
    _uses.append(use)
    try:
        yield use
    finally:
        _uses[:] = [each for each in _uses if each is not use]

"""One sample on the GPU: the variants are compiled, checked and timed. This runs in the tuner's child process."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from toolkit.core.creation import tensor
from toolkit.core.random import random_key, seed
from toolkit.core.tensor import Tensor
from toolkit.core.variants import Sample, Variants, families, using
from toolkit.ops.random.op import randn
from toolkit.tuning import comparing, peer
from toolkit.tuning.child import PEER
from toolkit.tuning.timing import LEGACY_STREAM, Passes, Stopwatch, Work

RERUNS = 3


class _NotCalledError(Exception):
    """Leaves a capture before anything is compiled."""


class Trial:
    """``announce(name, is_running)`` tells the parent whom to blame, and whether a kernel's time limit applies."""

    def __init__(self, device: Any, family: Variants, sample: Sample, announce: Callable[[str, bool], None]) -> None:
        self.device, self.family, self.sample, self.announce = device, family, sample, announce
        self.default, self.kinds = family.default.name, set[str]()
        announce(self.default, False)
        seed(0)
        random_key(device.name)  # its first use copies from the host, which a capture may not
        self.passes = Passes(sample.function, [self._input(each) for each in sample.inputs])

    def _input(self, given: Any) -> Tensor:
        if isinstance(given, np.ndarray):
            return tensor(given, device=self.device.name)
        return randn(given, dtype=self.sample.dtype, device=self.device.name, requires_grad=self.sample.backward)

    def _using(self, name: str) -> Any:
        """What other families remember must not matter, and may be what hangs."""
        defaults = {other: family.default.name for other, family in families.items()}
        return using({**defaults, self.family.name: [name, self.default]})

    def _grads(self, outputs: list[Tensor]) -> list[Tensor]:
        return [randn(out.shape, dtype=out.dtype, device=self.device.name) for out in outputs]

    def compile(self, name: str) -> Callable[[], list[np.ndarray]] | None:
        """A function that runs the variant on poisoned memory; None if it does not support the sample.

        A capture compiles and loads every kernel, and runs none. So no compile is ever taken for a hang.
        """
        self.announce(name, False)
        self.device.poisons_memory = True
        try:
            with self.device.capture() as graph, self._using(name) as block:
                results = self.passes.forward()
                if self.sample.backward:
                    results += self.passes.backward(results, self._grads(results))
                if not block.ran[self.family.name, name]:
                    raise _NotCalledError
        except _NotCalledError:
            return None
        finally:
            self.device.poisons_memory = False
        self.kinds |= {kind for family, kind in block.kinds if family == self.family.name}

        def run() -> list[np.ndarray]:
            seed(1)
            self.announce(name, True)
            graph.launch()
            self.device.synchronize()
            self.announce(name, False)
            return [result.numpy() for result in results if result is not None]

        return run

    def run(self, rivals: Sequence[str], stopwatch: Stopwatch, with_peer: bool) -> dict[str, float]:
        """The seconds of the default, the peer and each rival that supports the sample. Raises if one is wrong."""
        runs = {name: run for name in rivals if (run := self.compile(name))}
        if not runs and not self.sample.is_timed:
            return {}
        if (reference := self.compile(self.default)) is None:
            raise ValueError(f"the sample's function never calls {self.family.name}")
        if self.sample.is_timed and len(self.kinds) > 1:
            raise ValueError(f"a timed sample must make one kind of call, and this makes {sorted(self.kinds)}")
        runs, expected = {self.default: reference, **runs}, reference()
        for run in runs.values():
            _refuse(comparing.disagreement(first := run(), expected, np.dtype(self.sample.dtype)))
            for _ in range(RERUNS):
                _refuse(comparing.change(run(), first))
        if not self.sample.is_timed:
            return dict.fromkeys(runs, 0.0)
        names = list(runs)
        del runs, reference, run  # the graphs' memory
        return self._time(names, stopwatch, with_peer)

    def _time(self, names: list[str], stopwatch: Stopwatch, with_peer: bool) -> dict[str, float]:
        call, grads = self.passes.forward, []
        if self.sample.backward:
            with self._turn(self.default):
                outputs = self.passes.forward()
                call = functools.partial(self.passes.backward, outputs, grads := self._grads(outputs))
        runners = dict.fromkeys(names, Work(call))
        if with_peer and self.sample.peer:
            runners[PEER] = self._peer(self.sample.peer, grads)
        return stopwatch.race(runners, self._turn)

    @contextlib.contextmanager
    def _turn(self, name: str) -> Iterator[None]:
        self.announce(name, True)
        with self._using(self.default if name == PEER else name):
            yield
            self.device.synchronize()

    def _peer(self, function: Callable[..., Any], grads: list[Tensor]) -> Work:
        self.announce(PEER, False)  # its first call loads libraries
        inputs, grads = ([peer.peer_copy(each, peer.DEVICE) for each in some] for some in (self.passes.inputs, grads))
        passes = Passes(functools.partial(function, importlib.import_module("torch")), inputs)
        call = functools.partial(passes.backward, passes.forward(), grads) if self.sample.backward else passes.forward
        call()
        self.device.wait_for_all_streams()
        return Work(call, LEGACY_STREAM)


def _refuse(problem: str | None) -> None:
    if problem:
        raise RuntimeError(problem)

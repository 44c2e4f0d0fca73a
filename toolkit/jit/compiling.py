"""Watches Numba's compiles: an interrupt stops one only between two passes, and a slow one says what it is."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from toolkit import interrupts
from toolkit.jit import numba_compat
from toolkit.machine import place_on_machine

NOTICE_VARIABLE = "TOOLKIT_COMPILE_NOTICE"
NOTICE_SECONDS = 1.5
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Held while compiling or translating anything. A fork waits for it, so the child inherits nothing half made.
compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_announcing = False
        self.compiles: list[contextlib.ExitStack] = []


_thread = _ThreadState()


def _notice_seconds() -> float:
    setting = os.environ.get(NOTICE_VARIABLE) or str(NOTICE_SECONDS)
    with contextlib.suppress(ValueError):
        if (seconds := math.inf if setting == "off" else float(setting)) >= 0:
            place = place_on_machine()
            return math.inf if place and place[0] else seconds  # the other ranks compile the same kernels
    raise ValueError(f"{NOTICE_VARIABLE}: got {setting!r}, wanted a number of seconds, or 'off'")


class _Notice:
    """On a terminal, a line under any progress bars that goes when the compile ends. Elsewhere, a plain line."""

    def __init__(self, text: str) -> None:
        self.text, self.is_shown = text, False
        self.line: Any = None

    def show(self) -> None:
        from tqdm import tqdm

        self.is_shown = True
        with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed, or None
            if sys.stderr.isatty():
                self.line = tqdm(desc=self.text, bar_format="{desc}", leave=False)
            else:
                tqdm.write(self.text, sys.stderr)
                sys.stderr.flush()

    def hide(self) -> None:
        if self.line is not None:
            self.line.close()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A compile makes millions of objects that live until it ends, and Python's collector would keep visiting them."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def announce(what: str) -> Iterator[None]:
    """Wraps a compile. Says "Compiling `what`" on stderr once it has taken a while; blocks inside it say nothing."""
    with collector_paused(), _notice(what):
        yield


@contextlib.contextmanager
def _notice(what: str) -> Iterator[None]:
    seconds = _notice_seconds()
    if _thread.is_announcing or seconds > threading.TIMEOUT_MAX:
        yield
        return
    notice, start = _Notice(f"Compiling {what} ..."), time.monotonic()
    timer = threading.Timer(seconds, contextvars.copy_context().run, [notice.show])
    timer.daemon = True
    try:
        with interrupts.deferred():
            _thread.is_announcing = True
            timer.start()
        yield
    finally:
        _thread.is_announcing = False
        timer.cancel()
        if timer.ident is not None:
            timer.join()
        if not notice.is_shown and time.monotonic() - start >= seconds:  # the timer never got its turn
            notice.show()
        notice.hide()


def _listen(events: Any, kind: str, start: Callable[[Any], None], end: Callable[[], None] = lambda: None) -> None:
    class Listener(events.Listener):
        def on_start(self, event: Any) -> None:
            start(event.data)

        def on_end(self, event: Any) -> None:
            end()

    events.register(kind, Listener())


def _start_compile(details: dict[str, Any]) -> None:
    _thread.compiles.append(scope := contextlib.ExitStack())
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    if len(_thread.compiles) == 1 and any(file.startswith(_PACKAGE) and file != __file__ for file in callers):
        function = details["dispatcher"].py_func
        scope.enter_context(announce(f"{kernel_name(function)} for the cpu"))


def _end_compile() -> None:
    if _thread.compiles:
        _thread.compiles.pop().close()


def kernel_name(function: Any) -> str:
    """With its module, since many kernels are called `forward`."""
    module = str(function.__module__).removeprefix("toolkit.")
    return function.__name__ if module in ("__main__", "None") else f"{module}.{function.__name__}"


def _release_leaked(lock: Any) -> None:
    """No compile is running on this thread, so a lock that it holds was left by an earlier interrupt."""
    with contextlib.suppress(RuntimeError):  # not, or no longer, held
        while True:
            lock.release()


def broken_import(*packages: str) -> str | None:
    """What to do if one of Numba's packages is half imported: its `core`, which loads first, has lost its parent."""
    for package in packages:
        if f"{package}.core" in sys.modules and "core" not in getattr(sys.modules.get(package), "__dict__", ()):
            return f"an interrupt or an error left {package} half imported: {interrupts.RESTART}."
    return None


def watch_numba() -> None:
    """From now on, and for all of Numba's compiles: a lock that any of them leaked would hang our threads."""
    with interrupts.deferred():
        _watch_numba()


@functools.cache
def _watch_numba() -> None:
    if problem := broken_import("numba"):
        raise RuntimeError(problem)
    from numba.core import event

    for lock in numba_compat.compiler_locks():
        _release_leaked(lock)
    _listen(event, "numba:compiler_lock", lambda _: interrupts.hold(), interrupts.release)
    _listen(event, "numba:run_pass", lambda _: interrupts.checkpoint())
    _listen(event, "numba:compile", _start_compile, _end_compile)


def watch_numba_cuda() -> None:
    """Import numba-cuda whole, and watch it too. It takes Numba's lock first, but has passes of its own."""
    with interrupts.deferred():
        _watch_numba()
        _watch_numba_cuda()


@functools.cache
def _watch_numba_cuda() -> None:
    _listen(numba_compat.cuda_events(), "numba-cuda:run_pass", lambda _: interrupts.checkpoint())

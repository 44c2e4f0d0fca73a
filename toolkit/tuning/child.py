"""The tuner's handle on a child process. Only the end of a process stops an endless kernel, or clears a GPU's fault."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import IO, Any

from toolkit.jit.compiling import NOTICE_VARIABLE

PEER = "<PyTorch>"
"""Stands among the names of variants."""
HOST_TIME_LIMIT = 900.0
"""Seconds for anything but a kernel's run: an import, a compile."""
EXIT_TIME_LIMIT = 120.0

# The same search path, so the same toolkit and the same keys in the cache.
_START = (
    "import json, sys; sys.path[:], *settings = json.loads(sys.argv[1]); "
    "from toolkit.tuning.serving import serve; serve(*settings)"
)


class ChildError(RuntimeError):
    """`culprit` is the variant whose turn it was, if it was any's."""

    def __init__(self, reason: str, culprit: str | None) -> None:
        super().__init__(reason)
        self.culprit = culprit


class Child:
    """Starts on the first request, and again after a failure, since that may have spoilt the context or the inputs.

    It imports `modules`, and makes a `server`, ``"module:Class"``, whose methods are the requests. That gets a function
    ``announce(name, is_running)``, which says whose turn it is, and starts `time_limit` or the host's limit anew.
    """

    def __init__(self, server: str, modules: Sequence[str], time_limit: float) -> None:
        self.server, self.modules, self.time_limit = server, list(modules), time_limit
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._is_closed = threading.RLock(), False

    def _start(self) -> subprocess.Popen[str]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-c", _START, json.dumps([list(map(str, sys.path)), self.server, self.modules])],
            env=os.environ | {NOTICE_VARIABLE: "off"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the parent, which would otherwise blame a variant for it
        )
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(process.stdout, self._lines), daemon=True).start()
        return process

    def ask(self, request: str, *arguments: Any) -> Any:
        with self._lock:
            if self._is_closed:
                raise ChildError("the tuner has stopped", None)
            process = self._process = self._process or self._start()
        with contextlib.suppress(OSError, ValueError):  # it has died, as its output is about to show
            print(json.dumps([request, arguments]), file=process.stdin, flush=True)
        culprit, is_running = None, False
        while True:
            limit = self.time_limit if is_running else HOST_TIME_LIMIT
            message = self._next_message(process, limit) or {
                "error": f"{'hung' if is_running else 'stuck on the host'}: no end after {limit:g} s"
            }
            if "answer" in message:
                return message["answer"]
            if "error" in message:
                self.stop()
                raise ChildError(message["error"], culprit)
            culprit, is_running = message["turn"], message["is_running"]

    def _next_message(self, process: subprocess.Popen[str], limit: float) -> dict[str, Any] | None:
        deadline = time.monotonic() + limit
        while True:
            try:
                line = self._lines.get(timeout=0.1)  # on Windows, a longer wait would not see Ctrl-C
            except queue.Empty:
                if time.monotonic() > deadline:
                    return None
                continue
            if not line:
                return {"error": self._cause_of_death(process)}
            if line.startswith("{") and line.endswith("}\n"):  # what Python's start-up prints is not for us
                return json.loads(line)

    def _cause_of_death(self, process: subprocess.Popen[str]) -> str:
        status = process.wait(EXIT_TIME_LIMIT)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last = []
        with self._lock, contextlib.suppress(ValueError):  # another thread has closed it
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed ({cause})", *last])

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return
            process.kill()
            self._log.close()
            with contextlib.suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]
        try:
            process.wait(EXIT_TIME_LIMIT)
        except subprocess.TimeoutExpired:
            raise RuntimeError(
                f"process {process.pid} was killed, but the driver does not let it end; look at nvidia-smi"
            ) from None

    def close(self) -> None:
        """From any thread."""
        with self._lock:
            self._is_closed = True
        self.stop()


def _forward(source: IO[str], lines: queue.SimpleQueue[str]) -> None:
    with source:
        for line in source:
            lines.put(line)
    lines.put("")

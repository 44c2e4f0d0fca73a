"""The main loop of a `Child`: it answers one request at a time, each a line of JSON."""

from __future__ import annotations

import importlib
import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

from toolkit.core.variants import resolve


def serve(server_class: str, modules: Sequence[str]) -> None:
    # The pipes move aside, so that a kernel's printf cannot pass for a reply, and nothing else reads a request.
    source, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in source:
            requests.put(line)
        os._exit(0)  # the parent has gone, and must not leave an endless kernel on the GPU

    def send(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    threading.Thread(target=listen, daemon=True).start()
    server = None
    while True:
        request, arguments = json.loads(requests.get())
        try:
            if server is None:
                for module in modules:
                    importlib.import_module(module)
                server = resolve(server_class)(lambda name, is_running: send(turn=name, is_running=is_running))
            send(answer=getattr(server, request)(*arguments))
        except Exception as error:  # whatever a kernel, the compiler or the driver does is a finding
            send(error=describe_error(error))


def describe_error(error: Exception) -> str:
    """One line. Errors that nobody foresaw also say where they were raised."""
    text = " ".join(str(error).split())
    if type(error) in (RuntimeError, ValueError, ModuleNotFoundError):
        return text
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {text} ({os.path.basename(place.filename)}, line {place.lineno})"

"""An op of a user's, with variants that are right and variants that fail in each way that one can."""

import contextvars
import functools
import os
import signal
import time
from pathlib import Path

import numpy as np
from numba import cuda

import toolkit as tk
from toolkit.tuning import Sample, Variant, Variants

THREADS = 64
SIZE, RAGGED_SIZE = 4 * THREADS, 4 * THREADS + 1
DAWDLE = 20_000


@cuda.jit
def double(x, out, count, steps, factor):
    """A thread takes `steps` before it writes; a negative number never ends."""
    index, state = cuda.grid(1), 1
    while steps != 0:
        state, steps = (state * state + 1) | 1, steps - (steps > 0)
    if index < count and state:
        out[index] = x[index] * factor


def launch(ctx, x, out, steps=0, factor=2.0, count=None):
    count = x.size if count is None else count
    ctx.launch(double, -(-count // THREADS), THREADS, x, out, count, steps, np.float32(factor))


def without_the_tail(ctx, x, out):
    launch(ctx, x, out, count=x.size // THREADS * THREADS)


def out_of_bounds(ctx, x, out):
    launch(ctx, x, out, count=x.size + 2**20)


@cuda.jit
def nudge(out, runs):
    runs[0] += 1
    out[0] *= np.float32(1) + np.float32(runs[0] % 2) * np.float32(1e-6)


@functools.cache
def counter(device):
    return contextvars.Context().run(device.zeros, (1,), tk.int32)  # outside the capture, which would reset it


def unrepeatable(ctx, x, out):
    launch(ctx, x, out)
    ctx.launch(nudge, 1, 1, out, counter(ctx.device))


def crash(ctx, x, out):
    os.kill(os.getpid(), signal.SIGKILL)


@functools.cache
def compile_slowly():
    time.sleep(float(os.environ.get("COMPILE_SECONDS", 0)))


def late(ctx, x, out):
    compile_slowly()
    launch(ctx, x, out, steps=DAWDLE // 8)


def hang(ctx, x, out):
    if note := os.environ.get("PROCESS_NOTE"):
        Path(note).write_text(str(os.getpid()))
    launch(ctx, x, out, steps=-1)


def is_short(ctx, x, out):
    return x.size <= RAGGED_SIZE


def declare(name, *variants, default=None, peer=lambda torch, x: 2 * x):
    def samples():
        yield Sample("ragged", op, [(RAGGED_SIZE,)], is_timed=False)
        yield Sample("whole", op, [(SIZE,)], flops=SIZE, peer=peer)

    default = Variant("slow", default or functools.partial(launch, steps=DAWDLE))
    family = Variants(name, [default, *variants], lambda ctx, x, out: str(x.dtype), samples)
    op = tk.Op(name, inputs=("x",), cuda=family)
    return op


FAST, WRONG = Variant("fast", launch, is_short, can_hang=True), Variant("wrong", without_the_tail)
ENDLESS = Variant("endless", hang, can_hang=True)
sound = declare(
    "sound",
    Variant("late", late),
    FAST,
    Variant("slower", functools.partial(launch, steps=8 * DAWDLE)),
    Variant("elsewhere", "no_such_module:launch", can_hang=True, runs_on=lambda target: target.has_wgmma),
)
planted = declare("planted", WRONG, ENDLESS, FAST)
stuck = declare("stuck", ENDLESS)
baseless = declare("baseless", FAST, default=without_the_tail)
peerless = declare("peerless", FAST, peer=lambda torch, x: x @ x[1:])
troubled = declare(
    "troubled",
    Variant("inexact", functools.partial(launch, factor=2.01)),
    Variant("unrepeatable", unrepeatable),
    Variant("faulting", out_of_bounds),
    Variant("crashing", crash),
    Variant("missing", "no_such_module:launch"),
    FAST,
)

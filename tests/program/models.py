"""Small models and comparisons with eager code that these tests share. Everything is float32, to compile little."""

import dataclasses
import gc

import numpy as np

import toolkit as tk
from tests.support import normal
from toolkit.devices import get_device

CONFIG = tk.nn.TransformerConfig(vocabulary=20, context=8, width=16, layers=2, heads=2, hidden=24, dropout=0.1)
TOKENS = np.random.default_rng(0).integers(20, size=(6, 4, 9))
MODES = {"traced": tk.to_static, "graph": tk.to_static(cuda_graph=True)}


def eager(function):
    return function


def leaf(*shape, device="cpu", seed=0):
    return tk.tensor(normal(*shape, seed=seed), device=device, requires_grad=True)


def transformer(device="cpu", **changes):
    tk.seed(0)
    return tk.nn.Transformer(dataclasses.replace(CONFIG, **changes), device=device)


def training_step(model, optimizer, loss_of=None):
    """A function that learns to predict the next of some tokens, and gives the loss."""

    def step(tokens):
        optimizer.zero_grad()
        loss = (loss_of or model.loss)(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(model, wrap, whole_step=True, steps=4):
    """The losses, the last gradients and the weights, with `wrap` around the whole step or around the loss alone."""
    optimizer = tk.nn.AdamW(model.parameters())
    loss_of = model.loss if whole_step else wrap(model.loss)
    step = training_step(model, optimizer, loss_of)
    run, losses = wrap(step) if whole_step else step, []
    for index in range(steps):
        optimizer.lr = 0.01 / (index + 1)
        losses.append(run(tk.tensor(TOKENS[index], device=model.positions.device)))
    assert getattr(run if whole_step else loss_of, "trace_count", 1) == 1
    return [*losses, *(each.grad for each in model.parameters()), *model.parameters()]


def assert_same(actual, expected):
    """Bit for bit: a program runs the very kernels that eager code does."""
    for got, wanted in zip(actual, expected, strict=True):
        if got is None or wanted is None:
            assert got is wanted
            continue
        assert (type(got), got.spec, got.dtype, got.device) == (type(wanted), wanted.spec, wanted.dtype, wanted.device)
        assert np.array_equal(got.numpy(), wanted.numpy())


def assert_like_eager(scenario, wrap):
    """``scenario(wrap)`` returns tensors."""
    results = []
    for each in (wrap, eager):
        tk.seed(3)
        results.append(scenario(each))
    assert_same(*results)


def bytes_in_use(device="cpu"):
    gc.collect()
    return get_device(device).pool.bytes_in_use

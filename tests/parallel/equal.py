"""Compares a training step on a mesh with the same on one device, in float64, where a mistake cannot hide."""

import numpy as np

import toolkit as tk
from tests.support import assert_close

IDS, LABELS = np.random.default_rng(0).integers(29, size=(2, 8, 8), dtype=np.int32)
X, Y = np.random.default_rng(1).standard_normal((2, 8, 4, 6))
F64 = {"dtype": tk.float64, "device": "cpu"}


def decoder(**settings):
    sizes = {"vocabulary": 29, "context": 8, "width": 16, "layers": 4, "heads": 4, "kv_heads": 2, "hidden": 12}
    return tk.models.Decoder(tk.models.DecoderConfig(**{**sizes, "init_std": 0.3, **settings}), **F64)


def transformer(**settings):
    sizes = {"vocabulary": 29, "context": 8, "width": 16, "layers": 4, "heads": 4, "hidden": 12}
    return tk.nn.Transformer(tk.nn.TransformerConfig(**{**sizes, **settings}), **F64)


class Block(tk.nn.Module):
    """A user's layer: built-in ones, a bare parameter, and a point of its own."""

    reshard_points = ("hidden",)

    def __init__(self):
        self.norm = tk.nn.LayerNorm(6, **F64)
        self.up, self.down = tk.nn.Linear(6, 10, **F64), tk.nn.Linear(10, 6, **F64)
        self.mix = tk.nn.Parameter(tk.randn(6, 6, **F64))

    def forward(self, x):
        hidden = self.reshard_point("hidden", tk.tanh(self.up(self.norm(x))))
        return x + self.down(hidden) @ self.mix


class Net(tk.nn.Module):
    def __init__(self, layers=2):
        self.first = tk.nn.Linear(6, 6, **F64)
        self.blocks = [Block() for _ in range(layers)]
        self.last = tk.nn.Linear(6, 6, **F64)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def loss(self, x, y):
        return squared_error(self(x), y)


def squared_error(out, y):
    return ((out - y) ** 2).mean()


def seeded(build):
    tk.seed(0)
    model = build()
    tk.seed(1)
    return model


def plain_step(model, *batch, **options):
    loss = model.loss(*batch, **options)
    loss.backward()
    return loss


def results(model, loss):
    grads = {name: each.grad.numpy() for name, each in model.named_parameters() if each.grad is not None}
    assert all(each.grad.spec == each.spec for each in model.parameters() if each.grad is not None)
    return {"loss": loss.numpy(), **grads}


def assert_same(found, wanted):
    """Sums cancel, so each element may be off by the rounding of terms of about 100."""
    assert found.keys() == wanted.keys()
    for name in wanted:
        try:
            assert_close(found[name], wanted[name], 1e-10, terms=100)
        except AssertionError as error:
            error.add_note(name)
            raise


def assert_equals_one_device(build, spread, batch, step=plain_step, **options):
    """Returns the spread model, and the ledger of its step."""
    model = seeded(build)
    wanted = results(model, plain_step(model, *batch, **options))
    model = spread(seeded(build))
    with tk.ledger() as log:
        loss = step(model, *batch, **options)
    assert_same(results(model, loss), wanted)
    return model, log


def sent(log, collective=None, **fields):
    chosen = {**fields, **({"collective": collective} if collective else {})}
    return sum(each.total_bytes for each in log.entries if all(getattr(each, key) == chosen[key] for key in chosen))

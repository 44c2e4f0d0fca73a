"""Ops that write in place. These rows reach their rules; tests/nn checks their values and traces."""

import toolkit as tk
from tests.ops.row import Row
from tests.ops.table.layers import IDS
from tests.support import normal


def update(name, optimizer, sparse=False, **options):
    def step(lib, table):
        updater = optimizer([table], lr=0.1, **options)
        for _ in range(2):
            tk.ops.embedding(IDS, table, sparse=sparse).backward(normal(3, 4, 5))
        tk.nn.clip_grad_norm_([table], 1.0)
        updater.step()
        return table

    return Row(name, step, None, (7, 5), grad=False)


def two_passes(lib, x):
    for seed in range(2):
        x.backward(normal(4, 6, dtype=x.dtype, seed=seed))
    return x.grad


ROWS = [
    update("AdamW", tk.nn.AdamW),
    update("SGD", tk.nn.SGD, momentum=0.9),
    update("sparse AdamW", tk.nn.AdamW, sparse=True),
    update("sparse SGD", tk.nn.SGD, sparse=True, momentum=0.9),
    Row("two passes in 16 bits", two_passes, None, (4, 6), dtypes=[tk.bfloat16], grad=False),
]

"""Containers and parameter groups against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import toolkit as tk
from tests.support import normal

pytestmark = pytest.mark.slow


def test_one_program_trains_alike_in_both(torch):
    def run(nn, optimizers, tensor, state=None):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(tensor(normal(4, dtype=tk.float64)))
                self.register_buffer("shift", tensor(normal(4, dtype=tk.float64, seed=1)))
                self.body = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.Linear(4, 4))
                self.heads = nn.ModuleDict({"a": nn.ModuleList([nn.Linear(4, 2)])})

            def forward(self, x):
                return self.heads["a"][0](self.body(x * self.gain + self.shift))

        model = Net().to(tensor(np.zeros(1)).dtype)
        if state:
            model.load_state_dict(state)
        start = {name: np.array(value.tolist()) for name, value in model.state_dict().items()}
        model.body[0].register_forward_hook(lambda layer, args, out: out * out)
        groups = [{"params": model.body.parameters()}, {"params": [model.gain], "lr": 0.1, "weight_decay": 0}]
        optimizer = optimizers.AdamW(groups, lr=0.01)
        for step in range(3):
            optimizer.zero_grad()
            model(tensor(normal(3, 4, dtype=tk.float64, seed=step))).sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        return start, {name: value.tolist() for name, value in model.state_dict().items()}

    start, expected = run(torch.nn, torch.optim, torch.tensor)
    _, found = run(tk.nn, tk.nn, tk.tensor, start)
    assert list(found) == list(expected)
    for name in expected:
        assert_allclose(found[name], expected[name], rtol=1e-10, equal_nan=False)

"""What one training step of GPT-2 small asks of a GPU, counted on a device that runs nothing and has no memory."""

import collections
import numbers

import numpy as np
import pytest

import toolkit as tk
from toolkit import devices
from toolkit.core import random
from toolkit.devices.arrays import DeviceArray
from toolkit.devices.kernel_device import KernelDevice
from toolkit.jit.target import emulated_target
from toolkit.jit.tensor_map import TensorMap
from toolkit.nn import initial

pytestmark = pytest.mark.skipif(bool(devices.device_problem("emulator")), reason="needs NVIDIA's compiler")
PRODUCTS = (
    *("matmul", "attention_forward"),
    *("attention_row_terms", "attention_query_grad", "attention_key_value_grad"),
)
SIZES = {"vocabulary": 50257, "context": 1024, "width": 768, "layers": 12, "heads": 12}
MODELS = {
    "Transformer": lambda device: tk.nn.Transformer(tk.nn.TransformerConfig(**SIZES), tk.bfloat16, device),
    "from_config": lambda device: tk.models.from_config({"model_type": "gpt2"}, device, tk.bfloat16),  # with dropout
}


def bytes_in(argument):
    """Of every array that a kernel can reach through it, each time that it is passed."""
    if isinstance(argument, DeviceArray):
        return argument.nbytes
    if isinstance(argument, TensorMap):
        return bytes_in(argument.array)
    if isinstance(argument, tuple):
        return sum(map(bytes_in, argument))
    assert argument is None or isinstance(argument, numbers.Number | np.bool_)
    return 0


class CountingDevice(KernelDevice):
    name = "counting"

    def __init__(self):
        self.launches, self.bytes = collections.Counter(), collections.Counter()

    def _allocate(self, nbytes):
        """With no address, an array can reach a kernel only as an argument."""

    def upload(self, target, values):
        self.launches["upload"] += 1

    def download(self, array):
        return np.zeros(array.shape, array.dtype)

    def _start(self, kernel, grid, block, args, shared_bytes):
        name = kernel.py_func.__name__.removesuffix("_sm90")
        self.launches[name] += 1
        self.bytes[name] += bytes_in(args)


@pytest.fixture
def counting(monkeypatch):
    def without_values(self, shape, draw):
        return tk.zeros(*shape, dtype=self.dtype, device=self.device.name, requires_grad=True)

    monkeypatch.setitem(devices._devices, "counting", CountingDevice())
    monkeypatch.setattr(initial.Initializer, "_parameter", without_values)
    monkeypatch.setattr(random, "_states", {})
    return devices.get_device("counting")


@pytest.mark.parametrize("architecture", [(8, 0), (9, 0, "a")], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_step_of_gpt2_small(counting, name, architecture):
    counting.target = emulated_target(architecture)
    model = MODELS[name](counting.name)
    optimizer, ids = tk.nn.AdamW(model.parameters()), tk.zeros(8, 1024, dtype=tk.int64, device=counting.name)
    for _ in range(2):
        counting.launches.clear()
        counting.bytes.clear()
        optimizer.zero_grad()
        model.loss(ids, ids).backward()
        optimizer.step()
    assert counting.launches.total() <= 300, counting.launches
    assert sum(count for kernel, count in counting.bytes.items() if kernel not in PRODUCTS) <= 8e9, counting.bytes
    assert "_pad_rows" not in counting.launches
    # The count sees through the optimizer's tables: two bfloat16 arrays and three of float32.
    weights = sum(each.size for each in model.parameters())
    assert weights == 124_439_808 and counting.bytes["adamw"] >= 16 * weights

"""The code that only a GPU runs, on a stand-in driver. Where there is a GPU, the op tests run it for real."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_close, assert_matches_reference, normal
from toolkit.devices import device_problem, dlpack

if device_problem("emulator") or not device_problem("cuda"):
    pytest.skip("needs NVIDIA's compiler and no GPU", allow_module_level=True)

from numba import cuda

from tests.devices.fake_gpu import CAPABILITY, fake_gpu


@pytest.fixture(scope="module")
def gpu():
    with fake_gpu() as fake:
        yield fake


@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
def test_arrays_tuples_and_scalars_reach_the_kernels(gpu, dtype):
    def formula(x, y):
        return (x * y).sum(0) * 0.5

    before = len(gpu.launches)
    assert_matches_reference(formula, formula, normal(5, 8, dtype=dtype), normal(8, dtype=dtype), device="cuda")
    assert len(gpu.launches) > before


def test_none_and_named_tuples_reach_the_kernels(gpu):
    for optimizer in (tk.nn.SGD, tk.nn.AdamW):
        results = []
        for device in ("cuda", "cpu"):
            weight = tk.tensor(normal(8), device=device, requires_grad=True)
            weight.grad = tk.tensor(normal(8, seed=1), device=device)
            optimizer([weight], lr=0.1).step()
            results.append(weight)
        assert_close(*results)


def test_large_shared_memory_is_asked_for(gpu):
    @cuda.jit
    def through_shared(out):
        far = cuda.shared.array(0, np.float32)
        far[16000] = 3
        out[0] = far[16000]

    op = tk.Op("far", inputs=["x"], cuda=lambda ctx, x, out: ctx.launch(through_shared, 1, 1, out, shared_bytes=65536))
    assert op(tk.tensor([0.0], device="cuda")).item() == 3
    assert 65536 in gpu.shared_limits.values()


def test_a_bad_value_is_raised_at_the_next_synchronisation_and_stops_the_optimizer(gpu):
    table = tk.tensor(normal(4, 4), device="cuda", requires_grad=True)
    optimizer = tk.nn.SGD([table], lr=1)
    table.grad = tk.tensor(normal(4, 4), device="cuda")
    tk.ops.embedding([1, 4], table)
    optimizer.step()
    with pytest.raises((IndexError, ValueError), match="4"):
        table.numpy()
    np.testing.assert_array_equal(table.numpy(), normal(4, 4))


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-2, 1:], np.s_[:0], np.s_[2, 3:]], ids=str)
def test_another_librarys_gpu_array_comes_in(gpu, key):
    address = gpu.allocate(48, np.float32).__cuda_array_interface__["data"][0]
    memory = gpu.blocks[address].view(np.float32).reshape(6, 8)
    memory[:] = normal(6, 8)
    foreign = SimpleNamespace(__cuda_array_interface__=memory[key].__array_interface__)
    for device in ("cuda", "cpu"):
        np.testing.assert_array_equal(tk.tensor(foreign, device=device).numpy(), memory[key])


def test_a_gpu_tensor_goes_out(gpu):
    x = tk.tensor(normal(3, 4), device="cuda")
    interface = x.__cuda_array_interface__
    np.testing.assert_array_equal(np.asarray(SimpleNamespace(__array_interface__=interface)), normal(3, 4))
    capsule = x.__dlpack__(stream=1)
    header = dlpack._header(capsule)
    assert (header.data, header.device_type, header.ndim) == (interface["data"][0], *x.__dlpack_device__()[:1], 2)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), normal(3, 4))


def test_a_forked_child_is_told_to_spawn(gpu):
    with mock.patch.object(os, "getpid", lambda: -1), pytest.raises(RuntimeError, match="spawn"):
        tk.tensor([1.0], device="cuda")


@pytest.mark.slow
def test_a_whole_training_step_goes_through_numba_cudas_launcher_and_linker(gpu):
    config = tk.nn.TransformerConfig(
        vocabulary=32, context=16, width=64, layers=1, heads=1, experts=2, dropout=0.1, sparse_embeddings=True
    )
    ids, results = np.arange(32).reshape(2, 16), []
    for device in ("cuda", "cpu"):
        tk.seed(0)
        model = tk.nn.Transformer(config, tk.float16, device)
        loss = model.loss(ids, ids[::-1])
        loss.backward()
        tk.nn.AdamW(model.parameters()).step()
        results.append([loss, *(parameter.grad for parameter in model.parameters())])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, tolerance=2e-2)
    assert all(library.get_cubin(cc=CAPABILITY) for library in gpu.libraries)

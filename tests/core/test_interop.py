import numpy as np
import pytest

import toolkit as tk
from tests.support import FLOATS, normal


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


def read_only(array):
    array.flags.writeable = False
    return array


AWKWARD = {
    "stepped": normal(6, 8)[::-1, ::2],
    "fortran": np.asfortranarray(normal(6, 4)),
    "read-only": read_only(normal(6, 4)),
    "broadcast": np.broadcast_to(normal(4), (6, 4)),
    "big-endian": normal(6, 4).astype(">f4"),
    "empty": normal(0, 4),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_arrays_give_the_clean_result(device, name):
    array = AWKWARD[name]
    x = tk.tensor(array, device=device, requires_grad=True)
    (x * array).backward(array)
    np.testing.assert_array_equal(x.grad.numpy(), array * array)


@pytest.mark.parametrize("dtype", [*FLOATS, tk.int64, bool], ids=str)
def test_dlpack_goes_out_and_comes_back(device, dtype):
    x = tk.tensor(normal(3, 4), dtype, device)
    back = tk.tensor(x if device == "cuda" else OnlyDLPack(x))
    assert back.dtype == x.dtype
    np.testing.assert_array_equal(back.numpy(), x.numpy())


def test_dlpack_shares_cpu_memory_and_outlives_the_tensor():
    x = tk.tensor([1.0, 2.0], device="cpu")
    shared, copied = np.from_dlpack(x), np.from_dlpack(x, copy=True)
    x += 1
    del x
    tk.tensor([7.0, 7.0], device="cpu")
    assert (shared.tolist(), copied.tolist()) == ([2, 3], [1, 2])


def test_a_sharded_tensor_goes_out_as_its_global_value():
    x = tk.shard(normal(5, 2), tk.Mesh({"a": 2}), [tk.Shard(0)], "cpu")
    np.testing.assert_array_equal(np.from_dlpack(x), normal(5, 2))
    np.testing.assert_array_equal(np.asarray(x), normal(5, 2))
    assert not hasattr(x, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="only be exported as a copy"):
        x.__dlpack__(copy=False)


@pytest.mark.parametrize(
    ("data", "dtype"), [([1.5], tk.float32), (np.ones(1), tk.float64), ([1], tk.int64), (np.ones(1, np.int8), tk.int32)]
)
def test_default_dtypes(data, dtype):
    assert tk.tensor(data).dtype == dtype


@pytest.mark.parametrize("data", [["a"], [1j], None, [[1], [1, 2]], np.ma.array([1.0], mask=[True]), [2**63]])
def test_what_is_no_array_of_numbers_is_refused(data):
    with pytest.raises((TypeError, ValueError), match="array: got"):
        tk.tensor(data)

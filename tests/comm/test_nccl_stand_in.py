"""The stand-in against the real nccl4py, where that is installed. Neither needs a GPU here."""

import inspect

import numpy as np
import pytest

real = pytest.importorskip("nccl.core")

from tests.comm import fake_nccl  # noqa: E402
from toolkit.comm.nccl import _IN_PROGRESS, _SUCCESS, Buffer  # noqa: E402


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def public_functions(owner):
    found = inspect.getmembers(owner, lambda each: inspect.isfunction(each) or inspect.ismethod(each))
    return {name: function for name, function in found if not name.startswith("_")}


@pytest.mark.parametrize("name", ["", "Communicator", "UniqueId"])
def test_the_signatures_are_the_real_ones(name):
    ours, theirs = (getattr(module, name, module) for module in (fake_nccl, real))
    found = {each: parameters(function) for each, function in public_functions(ours).items()}
    assert found and found == {each: parameters(getattr(theirs, each)) for each in found}


def test_the_constants_are_the_real_ones():
    from nccl.bindings.nccl import Result

    assert (real.SUM, Result.Success, Result.InProgress) == (fake_nccl.SUM, _SUCCESS, _IN_PROGRESS)
    unique_id = bytes(range(128))
    assert bytes(real.UniqueId.from_bytes(unique_id)) == unique_id
    assert "version" in real.LibraryInfo.__dataclass_fields__ and hasattr(real.get_version(), "libnccl")


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("count", [5, 2**33])
def test_nccl4py_reads_our_buffers(dtype, count):
    from nccl.core.buffer import NcclBuffer

    read = NcclBuffer(Buffer(0x7F0000000108, count, np.dtype(dtype), gpu=3))
    assert (read.ptr, read.count, read.device_id) == (0x7F0000000108, count, 3)
    assert read.dtype == getattr(real, dtype.upper())

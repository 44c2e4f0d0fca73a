"""The calls that make a real CUDA graph, on a stand-in driver. Where there is a GPU, `test_graphs.py` runs them."""

import gc
import inspect
from unittest import mock

import pytest

import toolkit as tk
from tests.program.models import MODES, assert_like_eager, leaf
from tests.support import normal
from toolkit.devices import device_problem, get_device

if device_problem("emulator") or not device_problem("cuda"):
    pytest.skip("needs NVIDIA's compiler and no GPU", allow_module_level=True)

from cuda.bindings import driver
from numba.cuda import dispatcher

from tests.devices.fake_gpu import SUCCESS, fake_gpu


class FakeGraphs:
    """Stream capture as the driver documents it: launches are noted with their parameters, and run by the graph."""

    def __init__(self, gpu):
        self.gpu, self.open, self.graphs, self.executables, self.launched = gpu, None, {}, {}, 0

    def launch(self, *args):
        self.gpu.launch(*args) if self.open is None else self.open.append(args)

    def cuStreamBeginCapture(self, stream, mode):
        assert self.open is None and isinstance(mode, driver.CUstreamCaptureMode)
        self.open = []
        return SUCCESS

    def cuStreamEndCapture(self, stream):
        self.graphs[handle := object()], self.open = self.open, None
        return *SUCCESS, handle

    def cuGraphInstantiate(self, graph, flags):
        self.executables[handle := object()] = list(self.graphs[graph])
        return *SUCCESS, handle

    def cuGraphLaunch(self, executable, stream):
        self.launched += 1
        for args in self.executables[executable]:
            self.gpu.launch(*args)
        return SUCCESS

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]
        return SUCCESS

    def cuGraphExecDestroy(self, executable):
        del self.executables[executable]
        return SUCCESS


@pytest.fixture(scope="module")
def graphs():
    with fake_gpu() as gpu:
        fake = FakeGraphs(gpu)
        calls = {name: getattr(fake, name) for name in dir(fake) if name.startswith("cu")}
        for name, call in calls.items():
            assert len(inspect.signature(getattr(driver, name)).parameters) == len(inspect.signature(call).parameters)
        with (
            mock.patch.multiple(driver, **calls),
            mock.patch.object(dispatcher, "launch", fake.launch),
            mock.patch("numba.cuda.defer_cleanup"),
        ):
            yield fake


def test_both_passes_become_graphs_that_are_destroyed_in_the_end(graphs):
    def scenario(wrap):
        w = leaf(8, device="cuda")
        function, found = wrap(lambda x: x * w * w), []
        for seed in range(3):
            w.grad = None
            found.append(function(normal(8, seed=seed)))
            found[-1].backward(normal(8))
            found.append(w.grad)
        return [each.detach() for each in found]

    assert_like_eager(scenario, MODES["graph"])
    gc.collect()
    assert (graphs.launched, graphs.graphs, graphs.executables) == (4, {}, {})


def test_a_failed_launch_ends_the_capture(graphs):
    x = tk.tensor(normal(8), device="cuda")
    failing = mock.patch.object(dispatcher, "launch", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError), get_device("cuda").capture():
        x * x
    assert (graphs.open, graphs.graphs) == (None, {})

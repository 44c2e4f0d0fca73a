"""Training steps over NCCL's stand-in, whose streams run work as late as they may, and report unordered uses."""

import functools
import sys
from unittest import mock

import pytest

import toolkit as tk
from tests.comm.ranks import mesh_of_four, needs_mpi
from tests.comm.test_nccl import assert_passes_on_nccl, on_nccl, pytestmark  # noqa: F401
from tests.parallel.equal import F64, Net, X, Y, assert_same, plain_step, results, seeded
from toolkit.comm.distributed import Distributed

WRAPS = {"eager": lambda step: step, "traced": tk.to_static, "graph": tk.to_static(cuda_graph=True)}
STRATEGIES = {
    "data": ({"dp": 4}, {"data": "dp"}),
    "sharded": ({"dp": 2, "tp": 2}, {"sharded_parameters": "dp", "plan": {"*.*.up": tk.parallel.Colwise("tp")}}),
    "pipeline": ({"pp": 2, "dp": 2}, {"pipeline": "pp", "sharded_parameters": "dp"}),
}


@needs_mpi
@pytest.mark.slow
def test_a_job_trains_on_nccl():
    others = "tests/parallel/test_shard_map.py::test_a_ring_matmul_on_four"
    assert_passes_on_nccl("tests/parallel/test_on_nccl.py", others, "-k", "not a_job", seconds=1800)


def training(model, wrap, microbatches=None):
    optimizer, batch = tk.nn.SGD(model.parameters(), lr=0.1), [tk.tensor(each, **F64) for each in (X, Y)]
    run = tk.parallel.Pipeline(model, microbatches) if microbatches else functools.partial(plain_step, model)

    @wrap
    def step():
        optimizer.zero_grad()
        loss = run(*batch)
        optimizer.step()
        return loss.detach()

    return step


@on_nccl
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("name", STRATEGIES)
def test_steps_equal_one_device_and_collectives_start_before_they_are_needed(name, wrap):
    (axes, strategy), plain = STRATEGIES[name], seeded(Net)
    model = tk.parallelize(seeded(Net), mesh_of_four(**axes), **strategy)
    step, plain_training = (
        training(model, WRAPS[wrap], 2 if name == "pipeline" else None),
        training(plain, WRAPS["eager"]),
    )
    for _ in range(3):
        step().item(), plain_training()

    # For each bucket that is waited for: the kernels and graphs that were launched since it started.
    gpu, launched, gaps, start = sys.modules["nccl.core"].gpu, [], [], Distributed.start

    def watched(link, device, bucket):
        flight, before = start(link, device, bucket), len(launched)
        return lambda: (gaps.append((bucket[0].step.kind, len(launched) - before)), flight())[1]

    def counting(function):
        return lambda *args: (launched.append(None) if "copy" not in repr(args[1:2]) else None, function(*args))[1]

    from toolkit.devices.cuda import CudaDevice  # these need NVIDIA's packages
    from toolkit.devices.cuda_graph import CudaGraph

    with (
        mock.patch.object(Distributed, "start", watched),
        mock.patch.object(CudaDevice, "_start", counting(CudaDevice._start)),
        mock.patch.object(CudaGraph, "__call__", counting(CudaGraph.__call__)),
    ):
        before = gpu.copies, len(gpu.waits)
        loss = step()
        assert name == "pipeline" or (gpu.copies, len(gpu.waits)) == before
    assert_same(results(model, loss), results(plain, plain_training()))
    for kind in ["all_reduce"] if name == "data" else ["all_gather", "reduce_scatter"]:
        own = [gap for each, gap in gaps if each == kind]
        assert sum(gap > 0 for gap in own) > 0.7 * len(own) > 0, (kind, own)

"""The NCCL back end over its stand-in. The tests marked `on_nccl` run in the job that the first ones start."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import toolkit as tk
from tests.comm.on_nccl import run_on_nccl
from tests.comm.ranks import ON_NCCL, mesh_of_four, needs_mpi, run_ranks
from toolkit import Partial, Replicate, Shard
from toolkit.comm import agreement, backends, buckets, communicator, nccl_library
from toolkit.comm.job import job
from toolkit.core.reshard import follow, onto
from toolkit.demo.doctor import _try_nccl
from toolkit.devices import device_problem, get_device
from toolkit.sharding.routes import permutation

pytestmark = pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's packages")
on_nccl = pytest.mark.skipif(not ON_NCCL, reason="runs in the job that test_nccl.py starts")
VALUES = np.arange(32, dtype=np.float32).reshape(8, 4)


def assert_passes_on_nccl(*arguments, seconds=600):
    status, output = run_on_nccl("-xrs", *arguments, seconds=seconds)
    assert status == 0 and output.count(" passed") == 4 and ".py starts" not in output, output


@needs_mpi
def test_a_job_passes_the_tests_of_collectives():
    files = [f"tests/comm/test_{name}.py" for name in ("nccl", "stages_and_buckets", "large_counts", "collectives")]
    assert_passes_on_nccl(
        *files, "-k", "not (a_job or choice or every_pair or every_dtype or checkpoint or 16_bit_sum)"
    )


@needs_mpi
@pytest.mark.slow
def test_a_job_passes_the_mpi_suite():
    from tests.sharding.test_under_mpi import ON_BOTH_KINDS_OF_MESH

    assert_passes_on_nccl(*ON_BOTH_KINDS_OF_MESH, seconds=3600)


@pytest.fixture
def gpu():
    return sys.modules["nccl.core"].gpu


def every_kind_of_move(dtype):
    """A function that makes them, and what it must give."""
    mesh, values = mesh_of_four(pp=2, tp=2), VALUES.astype(dtype)
    x = tk.shard(values, mesh.stage("pp", 0), [Replicate(), Partial()], "cuda")

    def moves():
        with buckets.together():
            whole, rows = (x.reshard([Replicate(), each]) for each in (Replicate(), Shard(0)))
        turned = follow(rows + whole, permutation(rows.spec, 1, [(0, 1), (1, 0)]), "test", "asked for")
        columns = onto(turned, mesh.stage("pp", 1), "test", "asked for").reshard([Replicate(), Shard(1)])
        return onto(columns.reshard([Replicate()] * 2), mesh, "test", "asked for")

    return moves, np.roll(2 * values, 4, axis=0)


@on_nccl
@pytest.mark.parametrize("dtype", [tk.float32, tk.bfloat16], ids=str)
@pytest.mark.parametrize("wrap", [lambda function: function, tk.to_static(cuda_graph=True)], ids=["eager", "graph"])
def test_the_host_copies_nothing_and_waits_for_nothing(gpu, dtype, wrap):
    moves, expected = every_kind_of_move(dtype)
    moves = wrap(moves)
    for _ in range(2):
        moves().numpy()
    before = gpu.copies, len(gpu.waits), len(gpu.launches)
    with mock.patch.object(type(job()), "wait_until", side_effect=AssertionError("it waits for a rank")):
        results = [moves() for _ in range(2)]
    assert (gpu.copies, len(gpu.waits), len(gpu.launches)) == before
    for each in results:
        np.testing.assert_array_equal(each.numpy(), expected, strict=True)


@on_nccl
@pytest.mark.parametrize(("setting", "agreements"), [("", 0), ("0", 0), ("1", 1)])
def test_ranks_agree_first_only_if_asked(monkeypatch, setting, agreements):
    x = tk.shard(VALUES, mesh_of_four(a=4), [Partial()], "cuda")
    x.numpy()
    monkeypatch.setenv("TOOLKIT_COMM_CHECK", setting)
    with mock.patch.object(agreement, "agree", wraps=agreement.agree) as agree:
        np.testing.assert_array_equal(x.numpy(), VALUES)
    assert agree.call_count == agreements


@on_nccl
def test_mpi_can_be_chosen_instead(monkeypatch):
    (moves, expected), launches = every_kind_of_move(tk.float32), sys.modules["nccl.core"].launches
    link, before = communicator(mesh_of_four(a=4)), len(launches)
    assert link.overlaps(get_device("cuda"))
    monkeypatch.setenv("TOOLKIT_COMM_BACKEND", "mpi")
    np.testing.assert_array_equal(moves().numpy(), expected)
    assert len(launches) == before and not link.overlaps(get_device("cuda"))


@on_nccl
@pytest.mark.parametrize(
    ("old", "new", "call"),
    [
        (Partial(), Replicate(), "allreduce"),
        (Partial(), Shard(0), "reduce_scatter"),
        (Shard(0), Replicate(), "allgather"),
    ],
    ids=str,
)
def test_a_bucket_is_one_call_that_kernels_do_not_wait_for(old, new, call):
    launches = sys.modules["nccl.core"].launches
    sources = [tk.shard(VALUES * scale, mesh_of_four(a=4), [old], "cuda") for scale in (1, 2)]
    sources[0].reshard([new]).numpy()
    other, before = tk.tensor(VALUES, device="cuda"), len(launches)
    with buckets.together():
        moved = [each.reshard([new]) for each in sources]
    np.testing.assert_array_equal((other + other).numpy(), 2 * VALUES)
    assert [(each.names, each.requests) for each in launches[before:]] == [([call], None)]  # it has yet to start
    np.testing.assert_array_equal(moved[1].numpy(), 2 * VALUES)


@on_nccl
def test_the_buffers_of_a_send_come_back_once_it_is_complete():
    mesh, device = mesh_of_four(pp=2, tp=2), get_device("cuda")
    x, used = tk.shard(VALUES, mesh.stage("pp", 0), [Replicate()] * 2, "cuda"), []
    for _ in range(4):
        onto(x.clone(), mesh.stage("pp", 1), "test", "asked for")  # neither end asks for the result
        device.wait_for_all_streams()
        used.append(device.pool.bytes_in_use)
    assert used[1] == used[2] == used[3]


@on_nccl
@pytest.mark.parametrize("fault", ["no wait before", "no wait after", "buffers not held"])
def test_a_planted_fault_is_caught(monkeypatch, fault):
    from tests.devices.async_gpu import RaceError
    from toolkit.devices import cuda_streams

    device = get_device("cuda")
    side, wait_for = cuda_streams.SideStream(device), cuda_streams._wait_for

    def use():
        arrays = [device.zeros((4,), tk.float32)]
        join = side.run(lambda: device.accumulate(arrays[0], device.zeros((4,), tk.float32)))
        if fault == "buffers not held" and is_planted:
            side._in_flight.clear()
        device.zeros((4,), tk.float32)
        join()
        return device.download(arrays[0]).tolist()

    is_planted = False
    assert use() == [0] * 4
    is_planted, skipped = True, {"no wait before": side.stream, "no wait after": device.stream}.get(fault)
    monkeypatch.setattr(cuda_streams, "_wait_for", lambda event, stream: stream is skipped or wait_for(event, stream))
    with pytest.raises(RaceError):
        use()
    device.wait_for_all_streams()


@on_nccl
def test_the_doctor_tries_an_all_reduce():
    assert _try_nccl() == "works (NCCL 2.26.2, an all-reduce over 4 GPUs)"


SCRIPT = """
import os, sys
import numpy as np, toolkit as tk
from tests.comm import fake_nccl, on_nccl
from toolkit.core.reshard import onto
on_nccl.install({gpus})
mesh = tk.Mesh(dict(a=2), comm="mpi")
(rank,), x = mesh.local_ranks, tk.from_local([1.0, 2.0], mesh, [tk.Partial()], device="cuda")
{script}
print("the sum is", x.item(), x.item())
"""
BAD_ID = "tk.ops.embedding(tk.shard(np.int32([0, 77]), mesh, [tk.Shard(0)], 'cuda'), tk.ones((2, 4), device='cuda'))"
SENDS_DIFFER = """
os.environ["TOOLKIT_COMM_CHECK"] = "1"
onto(tk.shard(np.ones(3 + rank), mesh.stage("a", 0), [tk.Replicate()], "cuda"), mesh.stage("a", 1), "", "")
"""
COUNTS_DIFFER = "tk.shard(np.ones(3 + rank), mesh, [tk.Partial()], 'cuda').numpy()"  # the stand-in's own rule
LOST_PEER = "x.item(); fake_nccl.Communicator.async_error = 6 * rank; import time; time.sleep(60)"
slow = pytest.mark.slow


@needs_mpi
@pytest.mark.parametrize(
    ("gpus", "script", "shown"),
    [
        (2, "x.item(); rank and sys.exit()", "rank 1 has ended, so it cannot join"),
        (1, "", "ranks 0 and 1 share a GPU"),
        pytest.param(2, BAD_ID, "ids: got 77", marks=slow),
        pytest.param(2, "rank and sys.modules.update({'nccl.core': None})", "[nccl]', or", marks=slow),
        pytest.param(2, SENDS_DIFFER, "disagree on the next send", marks=slow),
        pytest.param(2, COUNTS_DIFFER, "calls ('allreduce', ", marks=slow),
        pytest.param(2, LOST_PEER, "NCCL failed: remote process exited", marks=slow),
    ],
    ids=["an exit", "a shared GPU", "a bad id", "a broken install", "other sends", "other counts", "an NCCL error"],
)
def test_a_job_ends_after(gpus, script, shown):
    status, output = run_ranks(2, "-c", SCRIPT.format(gpus=gpus, script=script))
    assert status != 0 and shown in output and "the sum is" not in output, output


@pytest.mark.parametrize(
    ("setting", "is_installed", "chosen"),
    [("", True, True), ("", False, False), ("mpi", True, False), ("nccl", False, True)],
)
def test_the_choice_of_back_end(monkeypatch, setting, is_installed, chosen):
    monkeypatch.setenv("TOOLKIT_COMM_BACKEND", setting)
    monkeypatch.setattr(backends, "has_nccl4py", lambda: is_installed)
    cuda, cpu = SimpleNamespace(name="cuda"), get_device("cpu")
    assert (backends.uses_nccl(cuda), backends.checks_agreement(cuda)) == (chosen, not chosen)
    assert (backends.uses_nccl(cpu), backends.checks_agreement(cpu)) == (False, True)


@pytest.mark.parametrize("variable", ["TOOLKIT_COMM_BACKEND", "TOOLKIT_COMM_CHECK"])
def test_an_unknown_choice_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "gloo")
    with pytest.raises(ValueError, match=f"{variable}: got 'gloo', wanted"):
        backends.checks_agreement(get_device("cpu"))


@pytest.mark.parametrize(
    ("library", "message"),
    [
        (None, "finds no libnccl"),
        (SimpleNamespace(version=SimpleNamespace(release=(2, 21, 5))), "wanted 2.26 or later"),
    ],
)
def test_a_choice_of_nccl_needs_its_library(monkeypatch, library, message):
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "0")
    monkeypatch.setitem(sys.modules, "nccl.core", SimpleNamespace(get_version=lambda: SimpleNamespace(libnccl=library)))
    with pytest.raises(RuntimeError, match=f"{message}.*TOOLKIT_COMM_BACKEND=mpi"):
        nccl_library.load_nccl.__wrapped__()

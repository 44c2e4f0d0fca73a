"""A job in which one rank fails must end, and show why. Rank 0 is waiting in an all-reduce each time."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.comm.ranks import ROOT, needs_mpi, run_ranks
from toolkit import machine
from toolkit.devices import device_problem

SCRIPT = """
import os, signal, sys
import toolkit as tk
is_rank_one = tk.machine.place_on_machine()[0] == 1
if is_rank_one:
    {early}
mesh = tk.Mesh(dict(a=2), comm="mpi")
x = tk.from_local([1.0, 2.0], mesh, [tk.Partial()], device="cpu")
if is_rank_one:
    {late}
print("the sum is", x.item())
"""
slow = pytest.mark.slow
RAISE = "raise KeyError('no such batch')"


@needs_mpi
@pytest.mark.parametrize(
    ("early", "late", "shown"),
    [
        ("pass", RAISE, ["rank 1 of 2 failed", "KeyError: 'no such batch'"]),
        (RAISE, "pass", ["a rank failed", "KeyError: 'no such batch'"]),
        ("pass", "os.kill(os.getpid(), signal.SIGKILL)", ["signal 9"]),
        pytest.param("pass", "sys.exit(0)", ["rank 1 has ended, so it cannot join"], marks=slow),
    ],
    ids=["raises", "raises before its mesh", "is killed", "exits"],
)
def test_the_job_ends_when_a_rank(early, late, shown):
    status, output = run_ranks(2, "-c", SCRIPT.format(early=early, late=late))
    assert status != 0
    assert "the sum is" not in output
    assert all(text in output for text in shown), output


STAGES = """
import numpy as np, toolkit as tk
from toolkit.core.reshard import onto
mesh = tk.Mesh(dict(pp=2, tp={tp}), comm="mpi")
(rank,), first, second = mesh.local_ranks, mesh.stage("pp", 0), mesh.stage("pp", 1)
def ones(stage, placement=tk.Replicate()):
    return tk.shard(np.ones((2, 2), np.float32), stage, [tk.Replicate(), placement], "cpu")
def send(start, end):
    return list(onto(ones(start), end, "test", "asked for")._pieces)
"""


@needs_mpi
@pytest.mark.parametrize(
    ("tp", "script", "shown"),
    [
        (1, "rank == 1 and send(first, second)", "rank 0 has ended, so it cannot join"),
        pytest.param(1, "rank == 0 and send(first, second)", "rank 1 has ended without joining a send", marks=slow),
        (1, "send(first, second) if rank else ones(second).numpy()", "rank 1 waits for rank 0: send of float32"),
        pytest.param(1, "tk.ops.embedding(np.array([77]), ones(first))", "ids: got 77", marks=slow),
        pytest.param(
            2, "rank and ones(first, tk.Partial()).reshard([tk.Replicate()] * 2)", "rank 0 has ended", marks=slow
        ),
    ],
    ids=["no send", "no receive", "a deadlock", "a bad value that nothing reads", "a member has ended"],
)
def test_a_job_of_stages_ends_after(tp, script, shown):
    status, output = run_ranks(2 * tp, "-c", STAGES.format(tp=tp) + script)
    assert status != 0 and shown in output, output


@needs_mpi
def test_a_failure_in_a_section_pairs_with_no_later_collective(tmp_path):
    tests = """
        import pytest
        import toolkit as tk
        mesh = tk.Mesh(dict(a=2), comm="mpi")
        x = tk.from_local([1.0, 2.0], mesh, [tk.Partial()], device="cpu")

        @pytest.fixture(autouse=True)
        def own_section(request):
            with tk.comm.section(request.node.nodeid):
                yield

        @pytest.mark.parametrize("fails", [True, False])
        def test_sum(fails):
            if fails and 1 in mesh.local_ranks:
                raise KeyError("no such " + "batch")
            assert x.item() == 3
    """
    (tmp_path / "test_job.py").write_text(textwrap.dedent(tests))
    status, output = run_ranks(2, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--rootdir", tmp_path, tmp_path)
    assert status != 0
    assert output.count("2 failed in") == 2, output
    assert all(text in output for text in ["KeyError: 'no such batch'", "disagree", "rank 1 has ended"]), output


def test_without_mpi4py_the_error_says_what_to_install():
    script = "import sys; sys.modules['mpi4py'] = None; import toolkit as tk; tk.Mesh({'a': 1}, comm='mpi')"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert "pip install 'numba-mesh-toolkit[mpi]'" in result.stderr


@pytest.mark.parametrize(
    ("variables", "bound_to", "place", "threads"),
    [
        ({}, 16, None, 16),
        ({"MPI_LOCALRANKID": "3", "MPI_LOCALNRANKS": "4"}, 16, (3, 4), 4),
        ({"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "32"}, 16, (0, 32), 1),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 8, (1, 2), 8),
        ({"SLURM_LOCALID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 2, (2, 4), 2),
        ({"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "4", "NUMBA_NUM_THREADS": "6"}, 16, (0, 4), 6),
    ],
)
def test_ranks_on_a_machine_of_sixteen_cores(monkeypatch, variables, bound_to, place, threads):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16 if process else bound_to), raising=False)
    assert (machine.place_on_machine(), machine.thread_count()) == (place, threads)


@pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's packages")
@pytest.mark.parametrize(("visible", "taken"), [(8, 3), (2, 1), (1, 0)])
def test_each_rank_takes_its_own_gpu(monkeypatch, visible, taken):
    from numba import cuda

    from tests.devices.fake_gpu import fake_gpu

    selected = []
    monkeypatch.setenv("MPI_LOCALRANKID", "3")
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    monkeypatch.setattr(cuda, "gpus", range(visible))
    monkeypatch.setattr(cuda, "select_device", selected.append)
    with fake_gpu():
        assert selected == [taken]

"""One job of four ranks repeats the tests that hold on both kinds of mesh. It comes last, when kernels are cached."""

import re

import pytest

from tests.comm.ranks import needs_mpi, run_ranks
from toolkit.__main__ import main

ON_BOTH_KINDS_OF_MESH = [
    "tests/comm/test_collectives.py",
    "tests/comm/test_large_counts.py",
    "tests/comm/test_stages_and_buckets.py",
    "tests/models/test_pretrained.py::test_a_job_of_ranks",
    "tests/nn/test_moe.py::test_a_job_of_ranks",
    "tests/sharding/test_hard_cases.py",
    "tests/parallel/test_strategies.py::test_a_job_of_ranks",
    "tests/parallel/test_strategies.py::test_a_job_of_ranks_replays_a_graph",
]


PLANS = [f"tests/parallel/test_{name}.py" for name in ("plans", "shard_map", "pipeline")]


@needs_mpi
@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(ON_BOTH_KINDS_OF_MESH, id="collectives"),
        pytest.param([*PLANS, "-k", "on_four and (interleaved or ring_matmul or users_model)"], id="some plans"),
        pytest.param([*PLANS, "-k", "on_four"], id="all plans", marks=pytest.mark.slow),
    ],
)
def test_four_ranks_pass_the_same_tests(selection):
    status, output = run_ranks(4, "-m", "pytest", "-qxrs", "-p", "no:cacheprovider", *selection, seconds=900)
    assert status == 0, output
    assert output.count(" passed") == 4, output
    assert "test_under_mpi.py starts" not in output


@needs_mpi
@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=2,tp=2", "pp=2,cp=2"])
def test_the_demo_prints_once_what_it_prints_in_one_process(tmp_path, capsys, mesh):
    def lines_that_repeat(output):
        """The first loss and the ledger."""
        return re.findall(r"^(?:Training loss: \S+|  (?:forward|backward|total) .*)", output, re.MULTILINE)

    arguments = ["demo", "--mesh", mesh, "--device", "cpu", "--steps", "3", "--out"]
    assert main([*arguments, str(tmp_path / "alone")]) == 0
    status, output = run_ranks(4, "-m", "toolkit", *arguments, tmp_path, seconds=900)
    assert status == 0, output
    assert output.count("comm='mpi'") == 1 and (tmp_path / "demo.png").exists()
    assert lines_that_repeat(output) == lines_that_repeat(capsys.readouterr().out) != []

    status, output = run_ranks(2, "-m", "toolkit", *arguments, tmp_path)
    assert status != 0 and "start it with mpiexec -n 4" in output and "Traceback" not in output

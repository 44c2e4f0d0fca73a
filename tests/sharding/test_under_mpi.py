"""One job of four ranks repeats the tests that hold on both kinds of mesh. It comes last, when kernels are cached."""

from tests.comm.ranks import needs_mpi, run_ranks

ON_BOTH_KINDS_OF_MESH = [
    "tests/comm/test_collectives.py",
]


@needs_mpi
def test_four_ranks_pass_the_same_tests():
    status, output = run_ranks(
        4, "-m", "pytest", "-qxrs", "-p", "no:cacheprovider", *ON_BOTH_KINDS_OF_MESH, seconds=600
    )
    assert status == 0, output
    assert output.count(" passed") == 4, output
    assert "test_under_mpi.py starts" not in output

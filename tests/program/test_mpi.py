"""Under MPI a graph is cut at each collective. Run as a script, this file is one rank of the test's job."""

from unittest import mock

import toolkit as tk
from tests.comm.ranks import needs_mpi, run_ranks
from tests.program.models import MODES, assert_like_eager
from tests.support import normal
from toolkit.devices.graph import Graph


def scenario(wrap):
    mesh = tk.Mesh({"tp": 2}, comm="mpi")
    w = tk.shard(normal(5, 8), mesh, [tk.Shard(0)], "cpu", requires_grad=True)
    function, found = wrap(lambda x: (x * w).sum(0).reshard([tk.Replicate()]) * w), []
    with tk.ledger() as log:
        for seed in range(3):
            w.grad = None
            found.append(function(normal(5, 8, seed=seed)))
            found[-1].backward(normal(5, 8))
            found.append(w.grad)
    assert [entry.phase for entry in log.entries] == ["forward", "backward"] * 3
    return found


@needs_mpi
def test_a_graph_is_cut_at_each_collective():
    status, output = run_ranks(2, "-m", "tests.program.test_mpi")
    assert status == 0 and output.count("[3, 3, 3, 3]") == 2, output


if __name__ == "__main__":
    with mock.patch.object(Graph, "launch", autospec=True, side_effect=Graph.launch) as launch:
        for each in MODES.values():
            assert_like_eager(scenario, each)
    print([len(call.args[0]._segments) for call in launch.call_args_list])

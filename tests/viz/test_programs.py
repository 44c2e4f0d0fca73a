import numpy as np
import pytest

import toolkit as tk
from tests.viz.looking import read, says, tagged

MESH = tk.Mesh({"tp": 2})


def traced(layers):
    model = tk.parallelize(tk.nn.Transformer(tk.nn.TransformerConfig(layers=layers), device="meta"), MESH, tensor="tp")
    return tk.to_static(model).trace(tk.tensor(np.zeros((2, 8), np.int32), device="meta"))


def test_the_graph_has_an_edge_for_each_use_and_a_band_for_each_collective():
    x = tk.shard(np.zeros((4, 4), np.float32), MESH, [tk.Shard(0)], device="meta")
    program = tk.to_static(lambda x: (x + tk.ops.relu(x)).reshard([tk.Replicate()])).trace(x).forward
    figure = tk.viz.program(program)
    assert sum(line.get_gid() == "edge" for line in figure.axes[0].lines) == 4
    assert len(tagged(figure, "collective")) == 1
    assert {"all_gather", "over tp, 32 B a device"} <= set(read(figure))


def test_a_long_trace_is_cut_and_says_so():
    trace = traced(layers=2)
    words = says(tk.viz.program(trace, slice(6)))
    assert all(f"{len(each.steps) - 6} more steps" in words for each in (trace.forward, trace.backward))


def test_memory_is_the_programs_own_report():
    small, large = traced(layers=1), traced(layers=2)
    figure = tk.viz.memory({"$small$": small, "large": large.forward})
    first, second = (list(patch.get_data().values) for patch in tagged(figure, "memory"))
    assert first == [*small.forward.memory, *small.backward.memory] and second == list(large.forward.memory)
    assert "$small$: peak" in says(figure)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="traced: got StaticFunction"):
        tk.viz.program(tk.to_static(abs))

import copy
import threading

import numpy as np
import pytest

import toolkit as tk
from toolkit import Partial, Replicate, Shard
from toolkit.comm.ledger import public_names
from toolkit.core import registry

MESH = tk.Mesh({"tp": 4})


def on_meta(shape, placement, dtype=np.float32):
    return tk.shard(np.zeros(shape, dtype), MESH, [placement], "meta", requires_grad=True)


def test_an_entry_says_who_when_where_how_much_and_why():
    x, w = on_meta((8, 16), Replicate()), on_meta((16, 16), Shard(1))
    with tk.ledger() as log:
        tk.ops.layer_norm(x @ w).sum().backward()
    assert [(each.op, each.phase, each.collective, each.mesh_axis, each.bytes_per_device) for each in log.entries] == [
        ("layer_norm", "forward", "all_gather", "tp", 8 * 4 * 4 * 3),
        ("grad", "backward", "all_reduce", "tp", 2 * 8 * 16 * 4 * 3 // 4),
    ]
    assert repr(log).splitlines() == [
        "pass      op          collective  axis  calls  bytes/device  reason",
        "forward   layer_norm  all_gather  tp        1           384  x: axis 1 must stay whole",
        "backward  grad        all_reduce  tp        1           768  a gradient ends up placed like its tensor",
        "total                                       2         1,152",
    ]


def test_ledgers_nest_and_keep_to_their_block_and_thread():
    x = on_meta((8,), Partial(), np.float16)
    with tk.ledger() as outer:
        x.reshard([Shard(0)])
        with tk.ledger() as inner:
            x.reshard([Replicate()]).reshard([Shard(0)])
        elsewhere = threading.Thread(target=x.reshard, args=([Shard(0)],))
        elsewhere.start()
        elsewhere.join()
    x.reshard([Shard(0)])
    assert [each.collective for each in outer.entries] == ["reduce_scatter", "all_reduce"]
    assert (outer.bytes_per_device, inner.bytes_per_device) == (12 + 24, 24)


def test_a_value_is_resharded_once_until_it_changes():
    x = on_meta((8, 16), Shard(1)).detach()
    with tk.ledger() as log:
        tk.ops.layer_norm(x), tk.ops.layer_norm(x)
        assert len(log.entries) == 1
        tk.ops.layer_norm(x.copy_(0))
    assert len(log.entries) == 2


def test_partial_gradients_are_added_before_they_are_reduced():
    x, w = on_meta((8, 16), Shard(0)), on_meta((16, 16), Replicate())
    with tk.ledger() as log:
        (x @ w @ w @ w).sum().backward()
    assert [each.collective for each in log.entries] == ["all_reduce"]


class Pair(tk.nn.Module):
    def __init__(self):
        self.up, self.down = tk.nn.Linear(8, 16, device="meta"), tk.nn.Linear(16, 8, device="meta")

    def forward(self, x):
        return self.down(self.up(x).relu())


def planned(**plan):
    model = tk.nn.Sequential(Pair(), Pair())
    return tk.parallelize(model, MESH, **plan)


def layers_in(log):
    return [(entry.phase, entry.layer) for entry in log.entries]


@pytest.mark.parametrize("wrap", [lambda model: model, tk.to_static, tk.recompute, copy.deepcopy])
def test_an_entry_names_its_layer_however_the_model_runs(wrap):
    model = wrap(planned(plan={"*.up": tk.parallel.Colwise("tp"), "*.down": tk.parallel.Rowwise("tp")}))
    with tk.ledger() as log:
        model(on_meta((4, 8), Replicate())).sum().backward()
    assert layers_in(log)[:2] == [("forward", "0.down"), ("forward", "1.down")]
    assert {layer for phase, layer in layers_in(log) if phase == "backward"} <= {"0.down", "1.down", "0.up", "1.up", ""}
    assert any(phase == "backward" and layer for phase, layer in layers_in(log))
    assert repr(log).splitlines()[1].split()[:2] == ["forward", "0-1.down"]


@pytest.mark.parametrize(
    ("split", "shown"), [([4], "4"), ([1, 4], "{1,4}"), ([9, 10, 11], "9-11"), (range(1, 16, 2), "{1,3,...,15}")]
)
def test_the_table_names_only_the_layers_that_sent(split, shown):
    model = tk.nn.Sequential(*(tk.nn.Linear(8, 8, device="meta") for _ in range(16)))
    tk.parallelize(model, MESH, plan={str(index): tk.parallel.Rowwise("tp") for index in split})
    with tk.ledger() as log:
        model(on_meta((4, 8), Replicate()))
    assert repr(log).splitlines()[1].split()[:2] == ["forward", shown]


@pytest.mark.parametrize("wrap", [lambda model: model, tk.to_static, copy.deepcopy])
def test_a_parameters_gathers_and_reductions_name_its_owner(wrap):
    model = wrap(planned(sharded_parameters="tp"))
    with tk.ledger() as log:
        model(on_meta((4, 8), Shard(0)).detach()).sum().backward()
    for collective in ("all_gather", "reduce_scatter"):
        assert {each.layer for each in log.entries if each.collective == collective} == {
            *("0.up", "0.down", "1.up", "1.down")
        }


def test_without_a_plan_a_layer_goes_by_its_class_and_an_error_leaves_no_name_behind():
    norm, x = tk.nn.LayerNorm(16, device="meta"), on_meta((8, 16), Shard(1))
    with pytest.raises(ValueError):
        norm(on_meta((8, 12), Shard(1)))
    with tk.ledger() as log:
        norm(x), x.reshard([Shard(0)])
    assert layers_in(log) == [("forward", "LayerNorm"), ("forward", "")]


def test_the_table_shows_only_public_names():
    public = {name for holder in (tk, tk.ops, tk.nn, tk.Tensor) for name in dir(holder)}
    symbols = "add subtract multiply divide floor_divide remainder power square slice equal not_equal less less_equal"
    spelled_out = {*symbols.split(), "bitwise_and", "bitwise_or", "bitwise_xor", "random", "split_norm"}
    shown = {public_names.get(name, name) for name, op in registry.ops.items() if not op.is_users}
    assert {name.removesuffix("_grad") for name in shown} - public - spelled_out == set()
    with tk.ledger() as log:
        tk.nn.MLP(16, 16, device="meta")(on_meta((8, 16), Partial()))
    assert [row.split()[:3] for row in repr(log).splitlines()[1:-1]] == [["forward", "MLP", "matmul"]]

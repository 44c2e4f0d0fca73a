import threading

import numpy as np

import toolkit as tk
from toolkit import Partial, Replicate, Shard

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

import dataclasses
import sys

import numpy as np
import pytest

import toolkit as tk
from toolkit import Partial, Replicate, Shard
from toolkit.planner.compare import train_step
from toolkit.planner.hardware import TILE_OVERHEAD
from toolkit.planner.pricing import in_units

SMALL = tk.nn.TransformerConfig(vocabulary=512, context=128, width=256, layers=2, heads=4)
LARGE = tk.nn.TransformerConfig(vocabulary=51200, context=2048, width=10240, layers=60, heads=80, recompute=True)
EVERYTHING = {"sharded_parameters": "dp", "tensor": "tp", "sequence": True, "vocabulary": "tp"}
ROUND = tk.Hardware(
    float_flops=1e6, memory_bandwidth=1e9, devices_a_node=4, node_bandwidth=1e3, network_bandwidth=1e2, latency=1,
    efficiency=0.5,
)  # fmt: skip


def step_of(config, mesh, batch, **strategy):
    model = tk.parallelize(tk.nn.Transformer(config, tk.bfloat16, "meta"), mesh, **strategy)
    ids = np.broadcast_to(np.int32(0), (batch, config.context))
    return train_step, model, tk.nn.AdamW(model.parameters()), ids, ids


def test_a_price_by_hand():
    mesh = tk.Mesh({"outer": 2, "inner": 4})
    a = tk.shard(np.zeros((10, 40), np.float32), mesh, [Shard(0), Shard(1)], "meta")
    b = tk.shard(np.zeros((40, 20), np.float32), mesh, [Replicate(), Shard(0)], "meta")
    cost = tk.price(lambda a: (a @ b).reshard([Shard(0), Replicate()]), a, hardware=ROUND)
    assert (cost.flops, cost.flops_per_device, cost.bytes_per_device) == (16000, 2000, 2 * 400 * 3 // 4)
    assert (cost.state_bytes, cost.working_bytes) == (800, 200 + 400 + 400)
    assert cost.estimated_compute_seconds == pytest.approx(2000 / 0.5e6)
    assert cost.estimated_communication_seconds == pytest.approx(2 + 600 / 500)
    assert "Estimated time on custom: 3.2 s (4 ms computing, 3.2 s communicating)" in repr(cost)


@pytest.mark.parametrize(
    ("hardware", "dtype", "precision", "rate"),
    [
        ("t4", tk.float16, "highest", 65e12),
        ("t4", tk.bfloat16, "highest", 8.1e12),
        ("t4", tk.float32, "high", 8.1e12),
        ("a100", tk.bfloat16, "highest", 312e12),
        ("a100", tk.float32, "highest", 19.5e12),
        ("a100", tk.float32, "high", 156e12),
        ("h100", tk.float32, "high", 494e12),
        ("a100", tk.float64, "high", 9.75e12),
        ("t4", tk.float64, "highest", 0.25e12),
    ],
    ids=str,
)
def test_a_product_is_priced_at_the_rate_of_the_instructions_that_it_gets(hardware, dtype, precision, rate):
    a = tk.zeros(8192, 8192, dtype=dtype, device="meta")
    tk.set_float32_matmul_precision(precision)
    try:
        cost = tk.price(lambda a: a @ a, a, hardware=hardware)
    finally:
        tk.set_float32_matmul_precision("highest")
    # On tensor cores, 2,048 tiles of depth 8,192 lose a little to their edges and to the last wave.
    chip, waves = cost.hardware, 2048 / cost.hardware.multiprocessors
    shape = 8192 / (8192 + TILE_OVERHEAD) * waves / (waves + 0.5) if rate > chip.float_flops else 1
    assert cost.estimated_seconds == pytest.approx(2 * 8192**3 / (chip.efficiency * shape * rate))


def test_an_axis_that_spans_nodes_uses_the_network():
    x = tk.shard(np.zeros(100, np.float32), tk.Mesh({"outer": 2, "inner": 4}), [Partial(), Replicate()], "meta")
    assert tk.price(x.reshard, [Replicate()] * 2, hardware=ROUND).estimated_seconds == pytest.approx(1 + 400 / 50)


def test_the_priced_ledger_is_that_of_the_step():
    config = dataclasses.replace(SMALL, experts=4, groups=2)
    function, *arguments = step_of(config, tk.Mesh({"dp": 2, "tp": 2}), 4, expert="dp", **EVERYTHING)
    cost = tk.price(function, *arguments)
    with tk.ledger() as log:
        function(*arguments)
    assert cost.ledger.entries == log.entries != []


def test_76_billion_parameters_on_1024_devices():
    call = step_of(LARGE, tk.Mesh({"dp": 128, "tp": 8}), 1024, **EVERYTHING)
    cost, size = tk.price(*call), sum(each.size for each in call[1].parameters())
    assert round(size / 1e9) == 76 and cost.fits
    # With recomputation a parameter takes 8 operations a token, and 2 + 3 * 4 bytes with its master and two moments.
    assert cost.flops == pytest.approx(8 * size * 1024 * 2048, rel=0.03)
    assert cost.flops_per_device == pytest.approx(cost.flops / 1024, rel=1e-3)
    assert cost.state_bytes == pytest.approx(14 * size / 1024, rel=0.01)


def test_the_work_of_pricing_does_not_grow_with_the_devices():
    def calls(devices):
        config = dataclasses.replace(SMALL, layers=1, context=4, width=1024, experts=devices, groups=devices)
        counted = []
        sys.setprofile(lambda *event: counted.append(None))
        try:
            tk.price(*step_of(config, tk.Mesh({"dp": devices, "tp": 4}), devices, expert="dp", **EVERYTHING))
        finally:
            sys.setprofile(None)
        return len(counted)

    calls(2)  # imports
    assert calls(2**14) < 1.1 * calls(8)


def test_a_ring_leaves_a_node_by_all_its_members_links():
    x = tk.shard(np.zeros(100, np.float32), tk.Mesh({"a": 8}), [Partial()], "meta")
    assert tk.price(x.reshard, [Replicate()], hardware=ROUND).estimated_seconds == pytest.approx(3 + 700 / (4 * 50))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ours.toml", b'base = "h100"\r\nnetwork_bandwidth = 12.5e9  # 100 Gb/s\r\n'),
        ("ours.JSON", b'\xef\xbb\xbf{"base": "h100", "network_bandwidth": 12500000000}'),
    ],
)
def test_hardware_from_a_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    wanted = dataclasses.replace(
        tk.price(abs, tk.ones(1), hardware="h100").hardware, name="ours", network_bandwidth=12.5e9
    )
    assert (
        tk.Hardware.from_file(tmp_path / name)
        == tk.price(abs, tk.ones(1), hardware=str(tmp_path / name)).hardware
        == wanted
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"half_flop = 1e12", "got the name 'half_flop', wanted half_flops"),
        ("a.toml", b'memory = "80GB"', "memory: got '80GB'"),
        ("a.toml", b"memory = nan", "memory: got nan"),
        ("a.toml", b"memory = 80 GB", "line 1"),
        ("a.toml", "memory = 1".encode("utf-16"), "utf-8"),
        ("a.json", b'{"base": "tpu"}', "base: got 'tpu'"),
        ("a.json", b"[1]", "wanted figures by name"),
        ("a.toml", b"memory = 80", "wanted bytes or operations in full"),
        ("a.toml", b"", "wanted figures by name"),
        ("a.yaml", b"", "wanted a .json or a .toml"),
    ],
)
def test_a_bad_hardware_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        tk.Hardware.from_file(tmp_path / name)


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda: tk.compare_plans(SMALL, 7, batch=8), ValueError, "devices: got 7, wanted a divisor of batch = 8"),
        (lambda: tk.compare_plans(SMALL, 0, batch=8), ValueError, "devices: got 0"),
        (lambda: tk.compare_plans(SMALL, 2, batch=8, length=129), ValueError, "length: got 129"),
        (lambda: tk.compare_plans("gpt2", 2, batch=8), TypeError, "config: got str"),
        (lambda: tk.price(abs, hardware="tpu"), ValueError, "got 'tpu', wanted a tk.Hardware or one of a100"),
        (lambda: tk.Hardware(node_bandwidth=0), ValueError, "node_bandwidth: got 0"),
        (lambda: tk.Hardware(efficiency=60), ValueError, "efficiency: got 60"),
    ],
)
def test_bad_arguments(ask, error, message):
    with pytest.raises(error, match=message):
        ask()


def test_units():
    shown = [in_units(*each) for each in [(0, "B"), (999_900, "B"), (1.254e9, "B"), (0.0123, "s"), (4321, "s")]]
    assert shown == ["0 B", "1 MB", "1.25 GB", "12.3 ms", "4320 s"]

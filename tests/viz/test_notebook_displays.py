import subprocess
import sys

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import toolkit as tk

HOSTILE = tk.Mesh({"<i>$x$": 2})


def shown(value):
    return DisplayFormatter().format(value)[0]


def sharded():
    return tk.shard(np.zeros((4, 4), np.float32), HOSTILE, [tk.Shard(0)], device="meta")


def test_importing_the_toolkit_is_light_and_pictures_need_no_pyplot():
    script = """
import sys, toolkit as tk
assert not {"matplotlib", "ipywidgets", "numba"} & set(sys.modules)
assert tk.Mesh({"x": 2})._repr_mimebundle_()[0]["image/png"].startswith(b"\\x89PNG")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_objects_show_one_picture_and_their_plain_repr():
    for value in (HOSTILE, sharded(), tk.rule("softmax").forward(sharded().spec), tk.viz.mesh(HOSTILE)):
        data = shown(value)
        assert set(data) == {"image/png", "text/plain"} and data["text/plain"] == repr(value)


def test_a_tensor_on_one_device_shows_only_its_values():
    assert set(shown(tk.tensor([1.0], device="cpu"))) == {"text/plain"}


def test_names_are_escaped_in_tables():
    with tk.ledger() as log:
        sharded().reshard([tk.Replicate()])
    trace = tk.to_static(lambda x: x.reshard([tk.Replicate()])).trace(sharded())
    for value in (log, trace, trace.forward):
        page = shown(value)["text/html"]
        assert "all_gather" in page and "&lt;i&gt;$x$" in page and "<i>" not in page


def test_explore_follows_the_chosen_mesh_and_placements():
    panel = tk.viz.explore(tk.ops.matmul)
    before = bytes(panel.pictures[0].value)
    panel.mesh.value = tk.Mesh({"dp": 2, "tp": 2})
    panel.placements["a"][1].value = tk.Shard(1)
    assert panel.result().outputs[0].placements == (tk.Shard(0), tk.Partial())
    assert bytes(panel.pictures[0].value) != before and not panel.message.value
    assert {"application/vnd.jupyter.widget-view+json", "image/png"} <= set(shown(panel))


def test_explore_has_sliders_for_dispatch():
    panel = tk.viz.explore("moe_gate_dispatch", (4, 2), np.eye(4, 2, dtype=np.float32) + 1, k=1, groups=2)
    before = bytes(panel.pictures[0].value)
    assert panel.result().outputs[0].shape == (2, 2, 2)
    panel.sliders["capacity_factor"].value = 3
    assert panel.result().outputs[0].shape == (2, 6, 2)
    assert bytes(panel.pictures[0].value) != before and not panel.message.value


def test_explore_shows_a_rules_error_in_place_of_a_stale_picture():
    def picky(x):
        if x.partial:
            raise ValueError("no <partial> values")
        return [x], [x]

    panel = tk.viz.explore(tk.Op("picky", inputs=["x"], numpy=abs, rule=picky), (4,))
    panel.placements["x"][0].value = tk.Partial()
    assert "no &lt;partial&gt; values" in panel.message.value and panel.pictures[0].layout.display == "none"
    panel.placements["x"][0].value = tk.Replicate()
    assert not panel.message.value and panel.pictures[0].layout.display is None


def test_explore_names_bad_arguments():
    with pytest.raises(ValueError, match="name: got 'absent'"):
        tk.viz.explore("absent")
    with pytest.raises(ValueError, match="examples: got none"):
        tk.viz.explore("layer_norm_grad")
    with pytest.raises(ValueError, match="matmul: b: got shape"):
        tk.viz.explore("matmul", (2, 3), (4, 5))

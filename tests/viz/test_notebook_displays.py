import subprocess
import sys

import numpy as np
import pytest
from IPython.core.completer import IPCompleter
from IPython.core.formatters import DisplayFormatter

import toolkit as tk
from tests.viz.looking import says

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


def test_a_sharded_scalar_shows_its_value_and_sends_nothing():
    total = tk.shard(np.arange(8, dtype=np.float32), tk.Mesh({"dp": 4}), [tk.Shard(0)], "cpu").sum()
    for value in (total, total.reshard([tk.Replicate()])):
        with tk.ledger() as log:
            data, words = shown(value), says(tk.viz.tensor(value))
        assert set(data) == {"text/plain"} and data["text/plain"].startswith("Tensor(28., []") and not log.entries
        assert "The scalar 28." in words and "float32, device cpu" in words
    assert "partial sum over dp" in repr(total)


def test_a_rule_is_shown_without_its_absent_inputs():
    a = sharded().spec
    for given, notation in (((a, a), "mk,kn->mn"), ((a, a, tk.sharding.Spec((4,), HOSTILE, [None])), "mk,kn,n->mn")):
        result = tk.rule("matmul").forward(*given)
        assert f"matmul: {notation} on" in repr(result) and notation.replace("->", " → ") in says(tk.viz.rule(result))


@pytest.mark.parametrize("package", ["viz", "ops", "nn", "models", "parallel", "program", "emulator", "sharding"])
def test_tab_offers_only_public_names(package):
    offered = IPCompleter(namespace={"tk": tk}).attr_matches(f"tk.{package}.")
    assert {name.rpartition(".")[2] for name in offered if "__" not in name} == set(getattr(tk, package).__all__)


def test_explore_keeps_placements_when_the_mesh_changes():
    panel = tk.viz.explore("matmul", mesh=tk.Mesh({"dp": 2, "tp": 2}))
    panel.placements["a"][0].value, panel.placements["b"][1].value = tk.Replicate(), tk.Shard(1)
    for axes in ({"dp": 2, "tp": 4}, {"dp": 3}, {"dp": 2, "ep": 2, "tp": 2}):
        panel.mesh.value = tk.Mesh(axes)
        a, b, _ = panel.result().given
        assert set(a.placements) == {tk.Replicate()}
        assert b.placements == tuple(tk.Shard(1) if axis == "tp" else tk.Replicate() for axis in axes)


def test_interact_redraws_and_shows_errors():
    calls = []

    def draw(kind, steps=3):
        calls.append((kind, steps))
        return tk.viz.loss_curve([{"<b>": 1}[kind]] * steps)

    panel = tk.viz.interact(draw, kind=["<b>", "<i>"], steps=range(1, 5))
    before = shown(panel)["image/png"]
    panel.controls["steps"].value = 4
    assert calls == [("<b>", 3), ("<b>", 4)] and shown(panel)["image/png"] != before
    panel.controls["kind"].value = "<i>"
    assert "KeyError(&#x27;&lt;i&gt;&#x27;)" in panel.message.value and panel.pictures[0].layout.display == "none"
    with pytest.raises(TypeError, match="steps: got 3, wanted a list"):
        tk.viz.interact(draw, steps=3)
    with pytest.raises(TypeError, match="draw: it gave int"):
        tk.viz.interact(lambda size: size, size=[1, 2])
    with pytest.raises(TypeError, match=r"steps: got \(1, 10\), wanted a list, a range"):
        tk.viz.interact(draw, steps=(1, 10))


def test_interact_takes_pyplots_figures_and_named_arrays():
    import matplotlib.pyplot as plt

    drawn = []

    def draw(curve=None):
        drawn.append(curve.tolist())
        figure, ax = plt.subplots()
        ax.plot(curve)
        return figure

    panel = tk.viz.interact(draw, curve={"up": np.arange(2), "down": -np.arange(2)})
    before = shown(panel)["image/png"]
    panel.controls["curve"].value = "down"
    assert drawn == [[0, 1], [0, -1]] and shown(panel)["image/png"] != before and plt.get_fignums() == []
    with pytest.raises(TypeError, match="curve: got arrays"):
        tk.viz.interact(draw, curve=[np.ones(2), np.zeros(2)])


def test_pictures_of_attention_name_a_bad_argument():
    q = tk.zeros(1, 100, 2, 32, device="meta")
    with pytest.raises(ValueError, match="got 'cp', but there is no mesh"):
        tk.viz.ring(q, "cp")
    with pytest.raises(TypeError, match="tile: got 16, wanted"):
        tk.viz.attention_tiles(q, tile=16)

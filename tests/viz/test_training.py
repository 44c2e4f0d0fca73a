import numpy as np
import pytest
from matplotlib.figure import Figure

import toolkit as tk
from tests.viz.looking import area, fills, read, says, tagged

CONFIG = tk.nn.TransformerConfig(width=96, layers=3, heads=4, experts=4)


def model_on(**axes):
    model = tk.nn.Transformer(CONFIG, device="meta")
    return tk.parallelize(model, tk.Mesh(axes), data="dp", tensor="tp", expert="dp") if axes else model


def test_holdings_fold_the_blocks_and_say_what_is_replicated():
    texts = read(tk.viz.holdings(model_on(dp=2, tp=2)))
    row = texts.index("blocks.0-2.attention.qkv_weight")
    assert texts[row + 1 : row + 3] == ["[96, 3, 4/tp, 24]", "2 times"]
    assert texts[texts.index("tokens.weight") + 2] == "replicated"


def test_holdings_draw_uneven_slices_to_scale_in_each_devices_colour():
    value = tk.shard(np.zeros((5, 3)), tk.Mesh({"x": 4}), [tk.Shard(0)], device="meta")
    figure = tk.viz.holdings({"$w$": value})
    slices = [tagged(figure, f"device {rank}") for rank in range(4)]
    assert [area(each) / area(slices[2]) for each in slices] == pytest.approx([2, 2, 1, 0])
    assert [fills(each) for each in slices] == [{tk.viz.device_color(rank)} for rank in range(4)]
    assert "device 0 holds 48 B of 120 B" in says(figure)


@pytest.mark.parametrize(
    ("axes", "last"), [({}, "device 0"), ({"dp": 4, "tp": 4}, "15"), ({"dp": 256, "tp": 4}, "1023")]
)
def test_holdings_reach_the_last_device(axes, last):
    assert any(text.endswith(last) for text in read(tk.viz.holdings(model_on(**axes))))


def test_loss_curve_draws_the_losses_the_marks_and_a_nan():
    figure = tk.viz.loss_curve([3.0, 2.0, np.nan], marks={"_$bigram$": 2.5})
    assert {"_$bigram$: 2.500", "not finite, first at step 3"} <= set(read(figure))
    curve, _, mark = figure.axes[0].lines
    np.testing.assert_array_equal(curve.get_xydata(), [[1, 3], [2, 2], [3, np.nan]])
    assert list(mark.get_ydata()) == [2.5, 2.5]


def test_pictures_compose_in_a_figure_of_the_callers():
    figure, (left, right) = tk.viz.panels(1, 2, size=(14, 6))
    assert tk.viz.loss_curve(np.linspace(5, 2, 500), ax=left) is figure
    assert tk.viz.holdings(model_on(dp=2, tp=2), ax=right) is figure
    assert {"mean of 21 steps", "Which device holds what"} <= set(read(figure))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="losses: got shape"):
        tk.viz.loss_curve([])
    with pytest.raises(TypeError, match="ax: got Figure"):
        tk.viz.loss_curve([1], ax=Figure())
    with pytest.raises(TypeError, match=r"tensors\['w'\]: got ndarray"):
        tk.viz.holdings({"w": np.zeros(3)})

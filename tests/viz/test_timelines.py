import numpy as np
import pytest

import toolkit as tk

CONFIG = tk.models.DecoderConfig(vocabulary=256, context=256, width=512, heads=4, layers=4)


def inked(figure, kind):
    bars = [
        path.vertices[:, 0]
        for each in figure.axes[0].collections
        if each.get_gid() == kind
        for path in each.get_paths()
    ]
    return sum(np.ptp(each) for each in bars)


def staged():
    model = tk.models.Decoder(CONFIG, tk.bfloat16, "meta")
    return tk.parallelize(model, tk.Mesh({"pp": 2, "tp": 2}), pipeline="pp", tensor="tp")


def test_a_schedule_shows_every_action():
    figure = tk.viz.timeline(tk.parallel.schedule("zero_bubble", 4, 6))
    assert [inked(figure, kind) for kind in ("forward", "backward", "weights")] == [4 * 6] * 3
    assert sorted(text.get_text() for text in figure.axes[0].texts) == sorted(
        f"{kind}{index}" for kind in "FBW" for index in [*range(6)] * 4
    )


def test_chunks_do_not_change_the_unit_of_time():
    for name in ("1f1b", "interleaved"):
        order = tk.parallel.schedule(name, 4, 8)
        assert tk.viz.timeline(order).axes[0].get_xlim()[1] == pytest.approx(3 * 8 * (1 + order.bubble))


def test_a_price_shows_each_stream_with_its_busy_time():
    price = tk.price_training(staged(), 16, 256, 4)
    figure = tk.viz.timeline(price)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [
        "stage 0",
        "pp",
        "tp",
        "stage 1",
        "pp",
        "tp",
    ]
    for kind in "forward", "backward", "optimizer", "communication":
        assert inked(figure, kind) == pytest.approx(
            sum(each.end - each.start for each in price.timeline.spans() if each.kind == kind)
        )
    with pytest.raises(TypeError, match="wanted a price"):
        tk.viz.timeline("1f1b")


def test_traffic_and_holdings_know_stages():
    from toolkit.viz.transfers import _bytes_on_whole_mesh

    model = staged()
    log = tk.price_training(model, 16, 256, 4).ledger
    assert all(_bytes_on_whole_mesh(entry, range(4)).sum() == entry.total_bytes for entry in log.entries)
    sends = sum(_bytes_on_whole_mesh(entry, range(4)) for entry in log.entries if entry.collective == "send")
    assert np.argwhere(sends).tolist() == [[0, 2], [1, 3], [2, 0], [3, 1]]
    assert "Bytes between devices" in repr(tk.viz.traffic(log))
    assert "Which device holds what" in repr(tk.viz.holdings(model))

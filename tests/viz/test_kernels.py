import numpy as np
import pytest

import toolkit as tk
from tests.viz.looking import area, read, says, tagged
from toolkit.devices import device_problem
from toolkit.viz.style import shortened

cuda = pytest.importorskip("numba.cuda")
pytestmark = pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's compiler")


@cuda.jit(lineinfo=True)
def spread(out, x, stride):
    staged = cuda.shared.array(1024, np.float32)
    lane = cuda.threadIdx.x
    staged[lane * stride] = x[lane * stride]  # <strided> $a$
    out[lane] = np.float32(2) * staged[lane * stride]


def profiled(stride):
    return tk.emulator.launch(spread, 1, 32, np.zeros(32, np.float32), np.ones(1024, np.float32), stride)


@pytest.mark.parametrize(("stride", "sectors", "conflicts"), [(0, 1, 0), (1, 4, 0), (2, 8, 1), (32, 32, 31)])
def test_a_warps_accesses_agree_with_the_counts(stride, sectors, conflicts):
    profile = profiled(stride)
    counts = next(each for each in profile.lines.values() if each.sectors)
    figure = tk.viz.accesses(profile, "<strided>")
    assert len(tagged(figure, "sector")) == counts.sectors == sectors
    assert len({word.get_y() for word in tagged(figure, "conflict")}) == counts.bank_conflicts == conflicts
    assert f"Global memory: 32 lanes read 4 bytes each, in {sectors} sector" in says(figure)


def test_source_lines_show_their_counts_and_their_waste():
    tight, loose = (tk.viz.profile(profiled(stride)) for stride in (1, 8))
    texts = read(loose)
    line = next(index for index, text in enumerate(texts) if "<strided> $a$" in text)
    assert texts[line + 2 : line + 4] == ["32", "8"]
    assert area(tagged(loose, "wasted")) > area(tagged(tight, "wasted"))


def test_the_roofline_places_kernels_by_their_counts():
    profiles = {"$tight$": profiled(1), "loose": profiled(8)}
    figure = tk.viz.roofline(profiles, tk.Hardware(float_flops=1e11, memory_bandwidth=1e12))
    points = {line.get_gid(): line.get_xydata()[0] for line in figure.axes[0].lines}
    assert points["$tight$"] == pytest.approx([32 / 256, 0.1])
    assert points["loose"] == pytest.approx([32 / 1152, 32 / 1152])
    assert {"$tight$: 0.125, compute-bound", "loose: 0.0278, memory-bound"} <= set(read(figure))


def test_a_listing_and_a_profile_show_escaped_source():
    profile = profiled(1)
    listing = tk.viz.source(spread)
    assert repr(listing).startswith("@cuda.jit(lineinfo=True)\ndef spread") and listing == tk.viz.source(profile)
    for page in (listing._repr_html_(), profile._repr_mimebundle_()[0]["text/html"]):
        assert "&lt;strided&gt;" in page and "<strided>" not in page


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no launches"):
        tk.viz.profile(tk.emulator.Profile())
    with pytest.raises(ValueError, match="line: got 'absent'"):
        tk.viz.accesses(profiled(1), "absent")
    with pytest.raises(TypeError, match="functions: got 3"):
        tk.viz.source(3)


def test_a_profile_around_cpu_ops_says_what_to_do():
    with tk.emulator.profile() as profile:
        tk.ones(4, device="cpu") + 1
    assert "device='emulator'" in repr(profile)


def test_long_lines_are_cut_between_words():
    assert shortened("store(out, row * width + column, value)", 30) == "store(out, row * width + …"
    assert shortened("x" * 40, 30) == "x" * 29 + "…"


def test_source_lists_a_function_that_another_calls():
    def caller():
        return shortened("")

    assert repr(tk.viz.source(caller, callee="shortened")) == repr(tk.viz.source(shortened))
    with pytest.raises(ValueError, match="callee: got 'absent'"):
        tk.viz.source(caller, callee="absent")

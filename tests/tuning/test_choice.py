"""Which variant a call gets: on the emulator, on a card before and after tuning, and when one is forced."""

import importlib
import os
import sys

import numpy as np
import pytest

import toolkit as tk
from toolkit.core import rankings, sources
from toolkit.core.variants import families
from toolkit.devices import get_device
from toolkit.jit import numba_compat
from toolkit.tuning import Variant, Variants, use


def chosen(op, device="cuda", size=256, dtype=np.float32, **forced):
    x = np.arange(size, dtype=dtype)
    with use(**forced) as ran:
        np.testing.assert_array_equal(op(tk.tensor(x, device=device)).numpy(), 2 * x)
    ((_, name),) = ran
    return name


def remember(name, found):
    path = rankings.path_of(get_device("cuda"), name, families[name].modules())
    rankings.write(path, found, {})
    families[name].forget_choices()
    return path


def test_the_emulator_takes_a_variant_that_can_hang_where_it_is_supported(planted):
    assert chosen(planted.sound, "emulator") == "fast"
    assert chosen(planted.sound, "emulator", size=300) == "slow"


def test_a_variant_is_imported_only_for_its_own_cards(planted):
    assert chosen(planted.sound, "emulator", size=300) == "slow"
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        chosen(planted.sound, "emulator:sm_90a")


def test_an_untuned_card_runs_the_default_and_says_so_once(planted, gpu, capsys):
    assert chosen(planted.sound, size=300) == "slow"
    assert capsys.readouterr().err == ""  # no other variant would have served
    assert [chosen(planted.sound), chosen(planted.sound), chosen(planted.planted)] == ["slow"] * 3
    (line,) = capsys.readouterr().err.splitlines()
    assert "`python -m toolkit tune --module tests.tuning.planted`" in line


def test_only_the_first_rank_of_a_machine_says_so(planted, gpu, capsys, monkeypatch, folder):
    monkeypatch.setenv("MPI_LOCALRANKID", "1")
    monkeypatch.setenv("MPI_LOCALNRANKS", "2")
    assert chosen(planted.sound) == "slow"
    assert capsys.readouterr().err == "" and not folder.exists()


def test_a_tuned_card_takes_the_fastest_that_supports_the_call(planted, gpu, capsys):
    remember("sound", {"float32": ["fast", "late"]})
    assert chosen(planted.sound) == "fast"
    assert chosen(planted.sound, size=300) == "late"
    assert chosen(planted.sound, dtype=np.float64) == "slow"  # another kind
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("change", ["name", "multiprocessors", "compiler"])
def test_another_card_or_compiler_forgets(planted, gpu, monkeypatch, change):
    remember("sound", {"float32": ["fast"]})
    device = get_device("cuda")
    if change == "compiler":
        monkeypatch.setattr(numba_compat, "nvvm_version", lambda: (99, 0))
    else:
        device.card += " PCIe" * (change == "name")
        device.target = device.target._replace(multiprocessors=108 if change == "name" else 14)
    assert rankings.read(device, "sound", families["sound"].modules(), families["sound"].variants) is None


@pytest.mark.parametrize(
    "content", ["", '{"rankings": {"float32": ["fa', "[]", '{"rankings": {"float32": ["gone"]}}', '{"rankings": 3}']
)
def test_a_damaged_file_gives_the_default_and_a_warning(planted, gpu, content):
    remember("sound", {}).write_text(content)
    with pytest.warns(UserWarning, match=r"sound-\w+\.json cannot be read .* `python -m toolkit tune` writes it anew"):
        assert chosen(planted.sound) == "slow"


def test_an_edit_to_any_file_that_a_launcher_depends_on_changes_the_digest(tmp_path, monkeypatch):
    files = {
        "mine/__init__.py": "",
        "mine/launchers.py": "import numpy as np\nfrom .inner import (  # kernels\n    first,\n    second as other,\n)",
        "mine/inner/__init__.py": "",
        "mine/inner/first.py": "def kernel():\n    import os, beside",
        "mine/inner/second.py": "from mine.sizes import ROWS",
        "mine/sizes.py": "ROWS = 64",
        "beside.py": "",
        "mine/unrelated.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()

    def is_noticed(name):
        before = sources.source_digest(["mine.launchers"])
        with (tmp_path / name).open("a") as file:
            file.write("EDITED = True\n")
        sources._read.cache_clear()
        return sources.source_digest(["mine.launchers"]) != before

    assert [name for name in files if not is_noticed(name)] == [
        *filter(lambda name: "__" in name, files),
        "mine/unrelated.py",
    ]
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("family", "module", "matters"),
    [
        ("grouped_matmul", "toolkit.ops.matmul.tilings", True),
        ("matmul", "toolkit.kernel.fragments", True),
        ("matmul", "toolkit.jit.compiler", True),
        ("attention_grad", "toolkit.ops.attention.cuda_scores", True),
        ("attention", "toolkit.ops.norm.layer_norm.cuda", False),
    ],
)
def test_which_of_our_files_a_result_depends_on(gpu, monkeypatch, family, module, matters):
    tk.tuning.variants()
    path, read = remember(family, {}), sources._read
    monkeypatch.setattr(sources, "_read", lambda name: ("edited", read(name)[1]) if name == module else read(name))
    assert (remember(family, {}) != path) == matters


def test_forcing(planted, gpu):
    assert chosen(planted.sound, sound="fast") == "fast"  # though it has not passed
    assert chosen(planted.sound, size=300, sound=["elsewhere", "fast", "late"]) == "late"
    with use(sound="late") as outer:
        assert [chosen(planted.sound, sound="slow"), chosen(planted.sound)] == ["slow", "late"]
    assert outer == {("sound", "slow"): 1, ("sound", "late"): 1}
    with pytest.raises(ValueError, match=r"'fast' was asked for, but does not support this call on sm_80 \(float32\[3"):
        chosen(planted.sound, size=300, sound="fast")
    assert chosen(planted.sound) == "slow"


def test_forcing_reaches_the_capture_of_a_graph(planted):
    graph, x = tk.to_static(lambda x: planted.sound(x), cuda_graph=True), tk.ones(8, device="emulator")
    with use(sound="late") as ran:
        assert [graph(x).tolist() for _ in range(4)] == [[2] * 8] * 4
    assert ran == {("sound", "late"): 2}  # the warm-up and the capture
    assert graph.trace_count == 1


@pytest.mark.parametrize(
    ("forced", "message"),
    [
        ({"gemm": "portable"}, "family: got 'gemm', wanted one of attention, attention_grad, grouped_matmul"),
        ({"matmul": "fastest"}, "matmul: got 'fastest', wanted one of portable, "),
        ({"matmul": []}, r"matmul: got \[\]"),
        ({"matmul": None}, "matmul: got None"),
    ],
)
def test_unknown_names(forced, message):
    with pytest.raises(ValueError, match=message), use(**forced):
        pass


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ([], "at least one"),
        ([Variant("a", os.abort)] * 2, "none twice"),
        ([Variant("a", os.abort, can_hang=True)], "'a', is the default"),
    ],
)
def test_bad_declarations(variants, message):
    with pytest.raises(ValueError, match=message):
        Variants("bad", variants)
    assert "bad" not in families

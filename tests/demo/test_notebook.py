import pytest
from IPython.core.inputtransformer2 import TransformerManager

from toolkit.demo import notebook


class Shell:
    def __init__(self):
        self.manager = TransformerManager()
        self.input_transformers_cleanup = self.manager.cleanup_transforms


@pytest.mark.parametrize(
    ("missing", "device"), [((), "cuda"), (("cuda",), "emulator"), (("cuda", "emulator"), "cpu")], ids=str
)
def test_marked_cells_are_skipped_only_without_the_compiler(monkeypatch, capsys, missing, device):
    shell = Shell()
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    monkeypatch.setattr(notebook, "device_problem", lambda name: "install it." if name in missing else None)
    assert notebook.kernel_device() == device

    ran = []
    for cell in ("ran.append('plain')", f"{notebook.NEEDS_COMPILER}\nran.append('marked')"):
        exec(shell.manager.transform_cell(cell), {"ran": ran})
    printed = capsys.readouterr().out
    assert ran == (["plain"] if device == "cpu" else ["plain", "marked"])
    assert f"on {device}" in printed
    assert ("install it." in printed) == ("Skipped" in printed) == (device == "cpu")

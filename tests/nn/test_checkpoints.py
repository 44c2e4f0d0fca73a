from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import toolkit as tk
from tests.support import FLOATS, normal

CONFIG = tk.nn.TransformerConfig(vocabulary=11, context=4, width=8, layers=1, heads=2, experts=3)


def test_every_dtype_and_layout_comes_back(tmp_path, device):
    arrays = {str(dtype): normal(3, 4, dtype=dtype).T for dtype in [*FLOATS, tk.int32, tk.int64, np.dtype(bool)]}
    arrays |= {"scalar": normal(), "empty": normal(0, 2)}
    tk.save(arrays, tmp_path / "all.safetensors")
    loaded = tk.load(tmp_path / "all.safetensors", device)
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)


def test_a_checkpoint_from_one_mesh_loads_on_another(tmp_path):
    saved = tk.parallelize(tk.nn.Transformer(CONFIG), tk.Mesh({"dp": 2, "tp": 2}), expert="dp", tensor="tp")
    loaded = tk.parallelize(tk.nn.Transformer(CONFIG), tk.Mesh({"dp": 3}), sharded_parameters="dp")
    tk.save(saved.state_dict(), tmp_path / "model")
    loaded.load_state_dict(tk.load(tmp_path / "model"))
    for ours, theirs in zip(loaded.parameters(), saved.parameters(), strict=True):
        assert ours.mesh == tk.Mesh({"dp": 3})
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_a_file_of_format_version_1_opens():
    loaded = tk.load(Path(__file__).parents[2] / "data" / "checkpoint_v1.safetensors")
    assert {name: (value.dtype, value.tolist()) for name, value in loaded.items()} == {
        "weight": (tk.bfloat16, [[1, 2], [3, 4]]),
        "steps": (tk.int64, [7]),
    }


def test_a_failed_save_leaves_the_old_file_whole(tmp_path):
    tk.save({"x": [1.0]}, tmp_path / "model")
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        tk.save({"x": [2.0]}, tmp_path / "model")
    assert tk.load(tmp_path / "model")["x"].item() == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("kept", [0, 5, 40, -3])
def test_a_truncated_file_is_named(tmp_path, kept):
    tk.save({"x": normal(9)}, tmp_path / "model")
    (tmp_path / "model").write_bytes((tmp_path / "model").read_bytes()[:kept])
    with pytest.raises(ValueError, match="model is truncated, damaged or not a safetensors file"):
        tk.load(tmp_path / "model")


def test_a_later_format_is_refused(tmp_path):
    safetensors.numpy.save_file({"x": normal(1)}, tmp_path / "model", {"toolkit_format_version": "2"})
    with pytest.raises(ValueError, match="format version 2, wanted 1"):
        tk.load(tmp_path / "model")


def test_a_state_that_does_not_fit_changes_nothing():
    layer = tk.nn.Linear(2, 3)
    before = layer.weight.numpy()
    with pytest.raises(ValueError, match=r"unexpected other; bias is \(4,\), wanted \(3,\)"):
        layer.load_state_dict({"weight": np.zeros((3, 2)), "bias": np.zeros(4), "other": [1]})
    with pytest.raises(ValueError, match="missing bias"):
        layer.load_state_dict({"weight": np.zeros((3, 2))})
    np.testing.assert_array_equal(layer.weight.numpy(), before)

"""Hugging Face's folders, against what transformers computed for those in data/models."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import toolkit as tk
from tests.comm.ranks import mesh_of_four
from tests.models.families import DATA, IDS, MESHES, RECORDED, check_model
from toolkit.__main__ import main


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", RECORDED)
def test_logits_gradients_and_greedy_tokens(family, mesh):
    check_model(DATA / family, DATA / family, "cpu", MESHES[mesh])


def test_a_job_of_ranks():
    model = tk.models.from_pretrained(DATA / "deepseek_v3", "cpu", mesh_of_four(ep=2, tp=2))
    expected = safetensors.numpy.load_file(DATA / "deepseek_v3/results.safetensors")
    np.testing.assert_allclose(model(IDS).numpy(), expected["logits"], rtol=0, atol=1e-3, equal_nan=False)
    assert np.array_equal(model.generate(IDS[:2, :5], 20), expected["tokens"])


def edited(tmp_path, family, settings=(), change=lambda tensors: tensors):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((DATA / family / "config.json").read_text()) | dict(settings))
    )
    safetensors.numpy.save_file(
        change(safetensors.numpy.load_file(DATA / family / "model.safetensors")), tmp_path / "model.safetensors"
    )
    return tmp_path


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"model_type": "qwen3"}, "model_type = 'qwen3', wanted one of gpt2, llama"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama", {"sliding_window": 4}, "it sets sliding_window, which is not implemented"),
        ("llama", {"quantization_config": {"bits": 4}}, "it sets quantization_config"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "the rope_type 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"hidden_size": "18"}, "hidden_size: got '18'"),
        ("llama", {"tie_word_embeddings": True}, r"differ, but are one tensor \(config.json ties them\)"),
        ("llama", {"num_hidden_layers": 1}, r"it has model\.layers\.1\."),
        ("llama", {"num_hidden_layers": 3}, r"it lacks layers\.2\."),
        ("llama", {"intermediate_size": 12}, r"gate_proj.weight is \(11, 18\), but config.json gives \(12, 18\)"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention = True"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise = 0.1"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias = True"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path, family, settings, message):
    with pytest.raises(ValueError, match=message):
        tk.models.from_pretrained(edited(tmp_path, family, settings), "cpu")


def test_a_stray_tensor_or_setting_can_be_left_out(tmp_path):
    edited(tmp_path, "llama", {"my_note": 1}, lambda tensors: tensors | {"model.mtp.0.weight": np.ones(3)})
    with pytest.raises(ValueError, match=r"it has model\.mtp\.0\.weight, for which the model has no place"):
        tk.models.from_pretrained(tmp_path, "cpu", ignore="my_note")
    assert_like_the_original(tk.models.from_pretrained(tmp_path, "cpu", ignore=["my_note", "model.mtp.*"]), "llama")


def assert_like_the_original(model, family):
    assert np.array_equal(model(IDS), tk.models.from_pretrained(DATA / family, "cpu")(IDS))


def test_files_as_older_versions_saved_them(tmp_path):
    rope = json.loads((DATA / "llama/config.json").read_text())["rope_parameters"]
    old = {
        "rope_parameters": None,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope,
        "torch_dtype": "float32",
    }
    edited(
        tmp_path, "llama", old, lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(5)}
    )
    assert_like_the_original(tk.models.from_pretrained(tmp_path, "cpu"), "llama")
    edited(
        tmp_path,
        "gpt2",
        {"n_ctx": 48},
        lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()},
    )
    assert_like_the_original(tk.models.from_pretrained(str(tmp_path), "cpu"), "gpt2")


def test_values_that_the_dtype_cannot_hold_are_refused(tmp_path):
    edited(tmp_path, "llama", (), lambda tensors: tensors | {"model.norm.weight": np.full(18, 1e6, np.float32)})
    with pytest.raises(ValueError, match=r"model\.norm\.weight has the value 1000000\.0, which float16 cannot hold"):
        tk.models.from_pretrained(tmp_path, "cpu", dtype=tk.float16)
    edited(tmp_path, "llama", (), lambda tensors: tensors | {"model.norm.weight": np.ones(18, np.int8)})
    with pytest.raises(TypeError, match="is int8, wanted floats"):
        tk.models.from_pretrained(tmp_path, "cpu")


def test_loading_holds_the_shards_and_one_tensor(tmp_path):
    wide = 16384

    def widened(tensors):
        return {
            name: np.ones([wide if size == 7 else size for size in each.shape], np.float32)
            for name, each in tensors.items()
        }

    edited(tmp_path, "mixtral", {"intermediate_size": wide}, widened)
    tracemalloc.start()
    model = tk.models.from_pretrained(tmp_path, "cpu", tk.Mesh({"ep": 2, "tp": 2}))
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    one_tensor = wide * 18 * 4
    assert model.blocks[0].feed_forward.up_weight.local(0).shape == (3, 18, wide // 2)
    assert one_tensor / 2 < peak - held < 3 * one_tensor  # with the copy of a slice, and the check of its values


@pytest.mark.parametrize("family", RECORDED)
def test_a_config_as_a_path_a_folder_or_a_dict(family):
    path, pretrained = DATA / family / "config.json", tk.models.from_pretrained(DATA / family, "meta")
    for config in path, str(path.parent), json.loads(path.read_text()):
        model = tk.models.from_config(config, "meta", tk.bfloat16)
        assert model.config == pretrained.config and model.training and not pretrained.training
        assert {each.dtype for each in model.parameters()} == {tk.bfloat16}


def test_the_default_configs_have_the_published_sizes():
    billions = {"gpt2": 0.124, "llama": 6.74, "mixtral": 46.7, "ernie4_5_moe": 21.8, "deepseek_v3": 671}
    for family, expected in billions.items():
        model = tk.models.from_config({"model_type": family}, "meta")
        assert float(f"{sum(each.size for each in model.parameters()) / 1e9:.3g}") == expected


def test_the_command_names_what_is_missing(tmp_path, capsys):
    shutil.copy(DATA / "llama/config.json", tmp_path)
    assert main(["generate", str(tmp_path), "Once"]) == 2
    assert "tokenizer" in capsys.readouterr().err

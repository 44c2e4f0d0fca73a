"""`from_pretrained` against transformers, on models that it builds and saves now, and on SmolLM2's real weights."""

import subprocess
import sys

import numpy as np
import pytest

from tests.models import families

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [*families.RECORDED.items(), *families.VARIANTS]


@pytest.mark.parametrize(("family", "settings"), CASES, ids=[f"{family}-{at}" for at, (family, _) in enumerate(CASES)])
def test_a_small_random_model(tmp_path, device, family, settings):
    pytest.importorskip("transformers")
    families.write_model(tmp_path, family, settings, max_shard_size="4KB")
    assert (tmp_path / "model.safetensors.index.json").is_file()
    for mesh in families.MESHES.values() if device == "cpu" else [None, families.MESHES["ep=2,tp=2"]]:
        families.check_model(tmp_path, tmp_path, device, mesh)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("smollm2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = np.array([tokenizer.encode("A prism splits white light into colours, because")])
    # Some of transformers' own float32 gradients are 3e-3 off these.
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float64")
    families.write_results(model, folder, ids, ids)
    return folder, ids, tokenizer


@pytest.mark.parametrize(
    ("device", "mesh"), [("cpu", None), ("cpu", {"ep": 2, "tp": 3}), ("emulator", None)], ids=str, indirect=["device"]
)
def test_smollm2(smollm2, device, mesh):
    folder, ids, _ = smollm2
    families.check_model(SMOLLM2, folder, device, mesh, ids, ids)


@pytest.mark.parametrize("chat", [False, True])
def test_the_command(smollm2, chat):
    import transformers

    tokenizer, prompt = smollm2[2], "What is the capital of Österreich?"
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    inputs = tokenizer(text if chat else prompt, return_tensors="pt")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32").generate(
        **inputs, max_new_tokens=20
    )
    expected = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] * chat :], skip_special_tokens=True)
    command = [sys.executable, "-m", "toolkit", "generate", SMOLLM2, prompt, "--tokens", "20", *["--chat"] * chat]
    assert subprocess.run(command, capture_output=True, check=True, text=True).stdout == expected + "\n"

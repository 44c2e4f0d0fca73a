"""Small models of each family in awkward sizes. Run as a module, this has transformers write data/models."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

import toolkit as tk
from tests.support import assert_close

DATA = Path(__file__).parents[2] / "data" / "models"
_SHARED = {"vocab_size": 37, "initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
_LLAMA = _SHARED | {
    **{"hidden_size": 18, "intermediate_size": 11, "num_hidden_layers": 2, "max_position_embeddings": 48},
    **{"num_attention_heads": 3, "num_key_value_heads": 1},
}
_DEEPSEEK = _LLAMA | {
    **{"num_key_value_heads": 3, "q_lora_rank": 7, "kv_lora_rank": 5, "qk_rope_head_dim": 4, "qk_nope_head_dim": 3},
    **{"v_head_dim": 5, "n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3},
    **{"moe_intermediate_size": 5, "first_k_dense_replace": 1},
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12, "rope_theta": 50.0}
RECORDED = {
    "gpt2": _SHARED | {"n_embd": 15, "n_head": 3, "n_layer": 2, "n_positions": 48, "n_inner": 13},
    "llama": _LLAMA | {"head_dim": 10, "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **_LLAMA3}},
    "mixtral": _LLAMA | {"num_local_experts": 5, "sliding_window": 6, "intermediate_size": 7, "pad_token_id": 4},
    "ernie4_5_moe": _LLAMA | {"moe_num_experts": 5, "moe_k": 2, "moe_intermediate_size": 5},
    "deepseek_v3": _DEEPSEEK | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
}
_WIDER = {"hidden_size": 36, "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 4}
VARIANTS = [
    ("ernie4_5_moe", RECORDED["ernie4_5_moe"] | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ("deepseek_v3", _DEEPSEEK | {"norm_topk_prob": None, "rope_interleave": None, "n_shared_experts": 0}),
    ("gpt2", RECORDED["gpt2"] | {"tie_word_embeddings": False, "scale_attn_weights": False, "n_inner": None}),
    ("llama", _LLAMA | _WIDER | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", _LLAMA | {"rope_parameters": _YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}}),
    ("llama", _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 30.0}}),
    (
        "mixtral",
        _LLAMA | _WIDER | {"num_experts_per_tok": 3, "output_router_logits": True, "router_aux_loss_coef": 0.3},
    ),
    (
        "ernie4_5_moe",
        RECORDED["ernie4_5_moe"]
        | _WIDER
        | {"moe_layer_interval": 2, "moe_num_shared_experts": 0, "moe_layer_end_index": 2},
    ),
    (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
    ("deepseek_v3", _DEEPSEEK | {"attention_bias": True, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}),
]
IDS = np.random.default_rng(1).integers(37, size=(4, 13))
IDS[0, 3], IDS[1, 5] = 0, 4  # the padding tokens
PROMPT, NEW_TOKENS = IDS[:2, :5], 20
MESHES = {"none": None, "ep=2,tp=2": {"ep": 2, "tp": 2}, "tp=3,dp=2": {"tp": 3, "dp": 2}}


def write_model(folder, family, settings, **save_options):
    """The weights; in the folder `gradients`, the same model with gradients for weights; and the other results."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    # Its grouped product refuses awkward sizes.
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for value in model.state_dict().values():
        if value.ndim == 1 or value.shape[0] == 1:  # gains and biases, which start as constants
            value += 0.1 * torch.randn_like(value)
    model.save_pretrained(folder, **save_options)
    write_results(model, folder, IDS, PROMPT)


def write_results(model, folder, ids, prompt):
    import torch

    prompt = torch.tensor(prompt)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None
    )
    found = model(torch.tensor(ids), labels=torch.tensor(ids))
    if model.dtype == torch.float64:  # its own loss is always float32
        found.loss = torch.nn.functional.cross_entropy(found.logits[:, :-1].mT, torch.tensor(ids[:, 1:]))
    found.loss.backward()
    results = {"logits": found.logits.detach().numpy(), "loss": found.loss.detach().numpy(), "tokens": tokens.numpy()}
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    model.save_pretrained(folder / "gradients")
    safetensors.numpy.save_file(results, folder / "results.safetensors")


def check_model(weights, results, device, mesh=None, ids=IDS, prompt=PROMPT):
    """Logits within 1e-3, the loss, every gradient, and the greedy tokens."""
    expected = safetensors.numpy.load_file(results / "results.safetensors")
    model = tk.models.from_pretrained(weights, device, mesh and tk.Mesh(mesh))
    with tk.no_grad():
        np.testing.assert_allclose(model(ids).numpy(), expected["logits"], rtol=0, atol=1e-3, equal_nan=False)
    assert np.array_equal(model.generate(prompt, NEW_TOKENS), expected["tokens"])

    model.train(json.loads((results / "gradients/config.json").read_text()).get("output_router_logits", False))
    loss = model.loss(ids, np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100))
    loss.backward()
    assert_close(loss, expected["loss"], tolerance=1e-5)
    gradients = tk.models.from_pretrained(results / "gradients", "cpu").state_dict()
    for name, parameter in model.named_parameters():
        # A matrix's gradient is a sum of outer products, whose terms cancel. So beside 1e-3 of itself, an element may
        # be off by that of the mean one in its row or its column. A key's bias has no gradient but rounding.
        sizes = np.abs(gradients[name.replace(".k.bias", ".q.bias")].numpy())
        lines = np.maximum(sizes.mean(0), sizes.mean(-1, keepdims=True))
        scale = sizes.mean() if name.endswith(".k.bias") else lines
        wanted = gradients[name].numpy()
        errors = np.abs(parameter.grad.numpy() - wanted) / (np.abs(wanted) + scale + np.finfo(np.float32).tiny)
        assert errors.max() <= 1e-3, name  # false for a NaN


if __name__ == "__main__":
    for name, own in RECORDED.items():
        write_model(DATA / name, name, own)
    for unused in DATA.rglob("generation_config.json"):
        unused.unlink()

"""Two published models, and each again in plain PyTorch, from our weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import toolkit as tk
from gpu_workloads.kernels import their_attention, their_rope

_GPT2 = {"model_type": "gpt2", "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
_SMOLLM2 = {
    **{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
    **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3},
    **{"rms_norm_eps": 1e-5, "rope_theta": 100000.0, "tie_word_embeddings": True},
}
MODELS = {"GPT-2 step": _GPT2, "SmolLM2 step": _SMOLLM2}
SMALL_MODELS = {
    "GPT-2 step": _GPT2 | {"vocab_size": 101, "n_embd": 64, "n_head": 1, "n_layer": 1},
    "SmolLM2 step": _SMOLLM2
    | {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 1},
}
TABLE = "tokens.weight"


def their_parameters(torch: Any, model: Any, copy: Callable[[tk.Tensor], Any]) -> dict[str, Any]:
    """As PyTorch's users lay them out: q, k and v are one matrix, and the vocabulary is padded to suit cuBLAS."""
    found = {name: copy(value).detach() for name, value in model.named_parameters()}
    for name in [name for name in found if ".attention.q." in name]:
        parts = [found.pop(name.replace(".q.", f".{each}.")).flatten(0, 1) for each in "qkv"]
        found[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    found[TABLE] = torch.nn.functional.pad(found[TABLE], (0, 0, 0, -len(found[TABLE]) % 64))
    return {name: (value.flatten(1) if value.ndim == 3 else value).requires_grad_() for name, value in found.items()}


def their_loss(torch: Any, config: Any, parameters: dict[str, Any]) -> Callable[[Any, Any], Any]:
    functional, is_gpt2 = torch.nn.functional, config.norm == "layer"
    width, layers, heads, epsilon, theta = config.width, config.layers, config.heads, config.epsilon, config.rope_theta
    kv_heads, vocabulary = config.kv_heads or heads, config.vocabulary
    table = parameters[TABLE]
    padding = torch.zeros(len(table), dtype=table.dtype, device=table.device)
    padding[vocabulary:] = -1e4

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, parameters[f"{name}.weight"], parameters.get(f"{name}.bias"))

    def norm(x: Any, name: str) -> Any:
        if is_gpt2:
            return functional.layer_norm(x, (width,), parameters[f"{name}.weight"], parameters[f"{name}.bias"], epsilon)
        return functional.rms_norm(x, (width,), parameters[f"{name}.weight"], epsilon)

    def attend(x: Any, name: str) -> Any:
        q, k, v = linear(x, f"{name}.qkv").unflatten(2, (-1, width // heads)).split([heads, kv_heads, kv_heads], 2)
        if not is_gpt2:
            q, k = their_rope(torch, q, theta), their_rope(torch, k, theta)
        out = their_attention(torch, q, k, v, is_causal=True, enable_gqa=heads != kv_heads)
        return linear(out.flatten(2), f"{name}.out")

    def feed_forward(x: Any, name: str) -> Any:
        up = linear(x, f"{name}.up")
        hidden = functional.gelu(up, approximate="tanh") if is_gpt2 else functional.silu(linear(x, f"{name}.gate")) * up
        return linear(hidden, f"{name}.down")

    def loss(ids: Any, labels: Any) -> Any:
        x = functional.embedding(ids, table)
        if is_gpt2:
            x = x + parameters["positions"][: ids.shape[1]]
        for layer in range(layers):
            x = x + attend(norm(x, f"blocks.{layer}.attention_norm"), f"blocks.{layer}.attention")
            x = x + feed_forward(norm(x, f"blocks.{layer}.feed_forward_norm"), f"blocks.{layer}.feed_forward")
        logits = functional.linear(norm(x, "norm"), table, padding if len(table) > vocabulary else None)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return loss


def training_step(loss_of: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    """In either library."""

    def step(ids: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(ids, labels)
        loss.backward()
        optimizer.step()
        return loss

    return step

"""A model fuses the work of neighbouring layers, unless someone is looking at them. Its results stay the same."""

import dataclasses

import numpy as np
import pytest

import toolkit as tk
from tests.program.models import assert_same
from tests.support import assert_all_close, normal, parameter_noise
from toolkit.core.apply import watcher
from toolkit.core.tape import setting
from toolkit.ops.random.keys import keys_drawn_ahead

SIZES = {"vocabulary": 19, "context": 8, "width": 8, "heads": 2, "hidden": 16}
RATES = dict.fromkeys(["embedding_dropout", "attention_dropout", "residual_dropout"], 0.25)
GPT2 = {"norm": "layer", "positions": "learned", "activation": "gelu", "attention_bias": True, "mlp_bias": True}
CONFIGS = {
    "Transformer": tk.nn.TransformerConfig(**SIZES, dropout=0.25),
    "gpt2": tk.models.DecoderConfig(**SIZES, **RATES, **GPT2, init_std=0.4),
    "llama": tk.models.DecoderConfig(**SIZES, **RATES, init_std=0.4),
}
FUSED = {"matmul_activation", "activated_matmul", "add_layer_norm", "pack_qkv", "padded_cross_entropy"}
IDS = np.random.default_rng(0).integers(19, size=(4, 8))


def build(name, device="cpu", dtype=tk.float32, **changes):
    tk.seed(0)
    kind = tk.nn.Transformer if name == "Transformer" else tk.models.Decoder
    model = kind(dataclasses.replace(CONFIGS[name], **changes), dtype, device)
    with tk.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter += (normal(*parameter.shape, seed=seed) / 8).astype(dtype)
    return model


def results(model):
    tk.seed(1)
    model.zero_grad()
    loss = model.loss(IDS, IDS[::-1])
    loss.backward()
    return [loss, *(each.grad for each in model.parameters())]


def results_and_ops(model):
    names = set()
    with setting(watcher, lambda plan, *others: names.add(plan.op.name)):
        return results(model), names


def with_hooks(model):
    """The dict receives each layer's arguments and result."""
    seen = {}
    for name, layer in model.named_modules():
        layer.register_forward_hook(lambda layer, args, output, name=name: seen.update({name: (args, output)}))
    return seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("name", CONFIGS)
def test_fused_layers_give_what_hooked_ones_do(device, name):
    found, fused_ops = results_and_ops(build(name, device))
    seen = with_hooks(hooked := build(name, device))
    expected, plain_ops = results_and_ops(hooked)
    assert_all_close(found, expected, parameter_noise(lambda: build(name), results))
    unused = {"Transformer": {"pack_qkv"}, "gpt2": set(), "llama": {"add_layer_norm", "pack_qkv"}}[name]
    assert FUSED & fused_ops == FUSED - unused - ({"padded_cross_entropy"} if device == "cpu" else set())
    assert FUSED & plain_ops <= {"padded_cross_entropy"}

    assert seen.keys() >= {name for name, _ in hooked.named_modules()} - {""}
    for layer in "blocks.0.feed_forward_norm", "blocks.1.attention_norm", "blocks.1.feed_forward.up", "norm":
        args, output = seen[layer]
        assert_same([dict(hooked.named_modules())[layer].forward(*args)], [output])
    assert_same(seen["blocks.1.attention_norm"][0], [seen["blocks.0"][1]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("dtype", [pytest.param(tk.float32, marks=pytest.mark.slow), tk.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_block_that_finishes_its_own_sum_gives_the_same_bits(device, name, dtype):
    assert_same(results(build(name, device, dtype, recompute=True)), results(build(name, device, dtype)))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_hook_may_replace_an_update_with_a_number(name):
    def logits(replace):
        model = build(name).eval()
        model.blocks[0].attention.register_forward_hook(lambda layer, args, output: replace(output))
        return [model(IDS)]

    noise = parameter_noise(lambda: build(name).eval(), lambda model: [model(IDS)])
    assert_all_close(logits(lambda output: 0.0), logits(tk.zeros_like), noise)


def test_a_layer_whose_forward_was_replaced_is_called():
    model, calls = build("gpt2"), []
    block = model.blocks[1]
    layers = [block.attention_norm, block.attention.k, block.feed_forward.down, model.blocks[0]]
    for layer in layers:
        layer.forward = lambda *args, layer=layer: calls.append(layer) or type(layer).forward(layer, *args)
    model(IDS)
    assert set(calls) == set(layers)


def test_keys_that_are_drawn_ahead_are_the_same_keys(device):
    def draw(count):
        return [tk.random_key(device).tolist() for _ in range(count)]

    tk.seed(7)
    with keys_drawn_ahead(device, 70):
        keys, state = draw(3), tk.get_rng_state()
        keys += draw(69)
    assert keys + draw(1) == [[7, call] for call in range(73)]
    with keys_drawn_ahead(device, 5):
        tk.set_rng_state(state)
        assert draw(2) == keys[3:5]


class _Scaled(tk.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 4


class _Hot(tk.models.Decoder):
    def forward(self, ids):
        return super().forward(ids) * 10


class _Capped(tk.models.Decoder):
    def logits(self, hidden):
        return (super().logits(hidden) * 10).tanh()


@pytest.mark.parametrize("change", ["table", "forward", "logits", "hook"])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_loss_goes_through_what_the_user_has_changed(change, has_room, monkeypatch):
    monkeypatch.setattr(tk.models.Decoder, "_has_room_for_logits", lambda self, hidden: has_room)
    sizes, ids = {"vocabulary": 23, "context": 8, "width": 16, "layers": 1, "heads": 2}, np.arange(16).reshape(2, 8)
    if change == "table":
        model = tk.nn.Transformer(tk.nn.TransformerConfig(**sizes), device="cpu")
    else:
        model = tk.models.Decoder(tk.models.DecoderConfig(**sizes), device="cpu")
    before = model.loss(ids, ids).item()
    if change == "hook":
        model.register_forward_hook(lambda layer, args, out: out * 10)
    elif change == "table":
        model.tokens.__class__ = _Scaled
    else:
        model.__class__ = _Hot if change == "forward" else _Capped
    assert model.loss(ids, ids).item() == pytest.approx(tk.ops.cross_entropy(model(ids), ids).item(), rel=1e-6)
    assert abs(model.loss(ids, ids).item() - before) > 0.01

import dataclasses

import numpy as np
import pytest

import toolkit as tk
from tests.bounded import Bounded
from tests.ops.references import cross_entropy, layer_norm, softmax
from tests.ops.test_activations import tanh_gelu_reference as gelu
from tests.support import assert_close, normal, parameter_noise

DENSE = tk.nn.TransformerConfig(vocabulary=20, context=8, width=16, layers=2, heads=2, hidden=24)
SPARSE = dataclasses.replace(DENSE, experts=4, capacity_factor=2, aux_loss_weight=0, tie_embeddings=False)
IDS, LABELS = np.random.default_rng(0).integers(20, size=(2, 3, 8))


def reference_logits(state, config, ids):
    """The model in NumPy on `Bounded` arrays, with no token dropped."""

    def norm(x, name):
        return layer_norm(x, state[f"{name}.weight"], state[f"{name}.bias"])[0]

    def attention(x, own):
        q, k, v = np.einsum("bld,dtnh->tbnlh", x, own("qkv_weight")) + own("qkv_bias")[:, None, :, None]
        scores = np.where(np.tri(x.shape[1]), q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1]), -np.inf)
        return np.einsum("bnlh,nhd->bld", softmax(scores, -1) @ v, own("out_weight")) + own("out_bias")

    def feed_forward(x, own):
        if not config.experts:
            return gelu(x @ own("up.weight").T + own("up.bias")) @ own("down.weight").T + own("down.bias")
        gates = softmax(x @ own("router"), -1)
        gates = gates * (gates.value >= np.sort(gates.value)[..., -config.k, None])
        hidden = gelu(np.einsum("bld,edf->blef", x, own("up_weight")) + own("up_bias"))
        return np.einsum(
            "ble,bled->bld", gates, np.einsum("blef,efd->bled", hidden, own("down_weight")) + own("down_bias")
        )

    x = state["tokens.weight"][ids] + state["positions"][: ids.shape[1]]
    for block in range(config.layers):
        for layer in (attention, feed_forward):
            name = f"blocks.{block}.{layer.__name__}"
            x = x + layer(norm(x, f"{name}_norm"), lambda key, name=name: state[f"{name}.{key}"])
    return norm(x, "norm") @ state.get("head.weight", state["tokens.weight"]).T


def random_model(config, device=None, dtype=tk.float32):
    """No parameter is left at zero or one, where a mistake in its use would not show."""
    model = tk.nn.Transformer(config, dtype, device)
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    model.load_state_dict({name: 0.3 * normal(*shapes[name], seed=seed) for seed, name in enumerate(shapes)})
    return model


@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "moe"])
def test_logits_loss_and_gradients_match_numpy(device, config):
    model = random_model(config, device)
    state = {name: Bounded(value.numpy(), requires_grad=True) for name, value in model.state_dict().items()}
    logits = reference_logits(state, config, IDS)
    expected = cross_entropy(logits, LABELS)
    expected.backward(1.0)

    assert_close(model(IDS), logits)
    loss = model.loss(IDS, LABELS)
    loss.backward()
    assert_close(loss, expected)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, state[name].grad)


@pytest.mark.parametrize("dtype", [tk.float16, tk.bfloat16, tk.float64], ids=str)
def test_it_learns_in_every_dtype(dtype):
    tk.seed(0)
    model = tk.nn.Transformer(dataclasses.replace(SPARSE, dropout=0.05, aux_loss_weight=0.01), dtype, "cpu")
    optimizer = tk.nn.AdamW(model.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        model.loss(IDS, LABELS).backward()
        optimizer.step()
    assert model.eval().loss(IDS, LABELS).item() < 0.3


@pytest.mark.parametrize("config", [DENSE, SPARSE], ids=["dense", "moe"])
def test_the_cache_gives_the_same_logits(config):
    model, cache = random_model(config).eval(), {}
    parts = [model(IDS[:, part], cache) for part in (slice(0, 5), slice(5, 6), slice(6, 8))]
    (noise,) = parameter_noise(lambda: random_model(config).eval(), lambda model: [model(IDS)])
    assert_close(tk.ops.concatenate(parts, axis=1), model(IDS), noise=noise)


def test_generate_is_greedy_and_goes_past_the_context():
    model = random_model(DENSE)
    tokens = model.generate(IDS[:, :3], 20)
    assert tokens.shape == (3, 23)
    assert model.training
    np.testing.assert_array_equal(tokens[:, 3:9], model(tokens[:, :8]).numpy().argmax(-1)[:, 2:])


def test_in_evaluation_no_token_depends_on_a_later_one():
    def build():
        return random_model(dataclasses.replace(SPARSE, capacity_factor=0.3, dropout=0.5)).eval()

    model, (noise,) = build(), parameter_noise(build, lambda model: [model(IDS[:, :4])])
    assert_close(model(IDS)[:, :4], model(IDS[:, :4]), noise=noise)


def test_a_module_lists_shared_parameters_once_and_saves_buffers():
    class Twice(tk.nn.Module):
        def __init__(self):
            self.layers = [tk.nn.MoE(4, 4, 2, corr_bias=True)] * 2

    module = Twice().eval().to("meta")
    assert len(module.parameters()) == 5
    assert module.state_dict()["layers.1.corr_bias"].device == "meta"
    assert not module.layers[0].training


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tk.nn.TransformerConfig(width=10, heads=4), "heads: got 4, wanted a divisor of width = 10"),
        (lambda: tk.nn.Transformer(DENSE)(np.zeros((1, 9), int)), "ids: got 9 positions, wanted at most context = 8"),
        (lambda: tk.nn.Transformer(DENSE)([1, 2]), r"ids: got shape \(2,\), wanted \[batch, length\]"),
        (lambda: tk.nn.Linear(3, 2)(normal(4)), "wanted a last axis of in_features = 3"),
        (lambda: tk.nn.LayerNorm((2, 3))(normal(3, 2)), r"wanted one that ends in \(2, 3\)"),
        (lambda: tk.nn.MoE(4, 4, experts=2, k=3), "k: got 3"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()

"""The decoder's options that no family uses, against NumPy; and packing, caches, traces and meshes against itself."""

import dataclasses

import numpy as np
import pytest
from scipy import special

import toolkit as tk
from tests.ops import attention_reference, references
from tests.program.models import MODES, assert_like_eager, assert_same, training_step
from tests.support import assert_close, exact, normal

CONFIG = tk.models.DecoderConfig(
    vocabulary=19, context=12, width=8, heads=4, kv_heads=2, head_size=6, hidden=10, init_std=0.4
)
LATENT = {"kv_heads": None, "latent": tk.models.LatentConfig(kv_rank=5, rope_size=2, value_size=3, q_rank=4)}
FORMS = {
    "post": {"norm_placement": "post", "window": 3},
    "sandwich": {"norm_placement": "sandwich", "qk_norm": True, "norm": "layer", "positions": "learned"},
    "latent": {**LATENT, "qk_norm": True, "tie_embeddings": False},
    "experts": {"experts": 4, "expert_layers": [1], "shared_hidden": 3, "router": tk.nn.TopK(z_loss=0.1)},
}
IDS = np.random.default_rng(0).integers(19, size=(4, 9))
TERMS = 2**10  # float64 through two layers


def build(dtype=tk.float64, device="cpu", **changes):
    tk.seed(0)
    model = tk.models.Decoder(dataclasses.replace(CONFIG, **changes), dtype, device)
    with tk.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter += normal(*parameter.shape, dtype=dtype, seed=seed) / 8
    return model


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("placement", ["pre", "post", "sandwich"])
def test_where_the_norms_go(placement, qk_norm):
    model = build(norm_placement=placement, qk_norm=qk_norm, layers=1)
    own = {
        name.removeprefix("blocks.0.").removesuffix(".weight"): each.numpy()
        for name, each in model.state_dict().items()
    }

    def norm(name, x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * own[name] if name in own else x

    def attention(x):
        q, k, v = (
            norm(f"attention.{each}_norm", np.einsum("blw,hsw->blhs", x, own[f"attention.{each}"])) for each in "qkv"
        )
        mixed = attention_reference.attention(references.rope(q), references.rope(k), v, causal=True)
        return np.einsum("blhs,whs->blw", exact(mixed), own["attention.out"])

    def feed_forward(x):
        gate, up = (x @ own[f"feed_forward.{each}"].T for each in ("gate", "up"))
        return gate * special.expit(gate) * up @ own["feed_forward.down"].T

    assert len(own) == 11 + {"pre": 0, "post": -1, "sandwich": 2}[placement] + 2 * qk_norm
    x = own["tokens"][IDS]
    for layer in attention, feed_forward:
        before, after = f"{layer.__name__}_norm", f"{layer.__name__}_out_norm"
        x = norm(before, x + layer(x)) if placement == "post" else x + norm(after, layer(norm(before, x)))
    assert_close(model(IDS), norm("norm", x) @ own["tokens"].T, terms=TERMS)


@pytest.mark.parametrize("form", FORMS)
def test_packed_sequences_equal_separate_ones(form):
    model, positions = build(**FORMS[form]), np.r_[:4, :5]
    packed = model(IDS, positions=positions, segment_ids=np.tile((positions == 0).cumsum(), (4, 1)))
    assert_close(packed, tk.ops.concatenate([model(IDS[:, :4]), model(IDS[:, 4:])], axis=1), terms=TERMS)


@pytest.mark.parametrize("form", FORMS)
def test_a_cache_changes_nothing(form):
    model = build(**FORMS[form])
    cache = model.new_cache(4, 9)
    with tk.no_grad():
        steps = [model(IDS[:, at], cache) for at in np.s_[:4, 4:5, 5:8, 8:]]
    assert_close(tk.ops.concatenate(steps, axis=1), model(IDS), terms=TERMS)


def test_generate_slides_at_the_end_of_the_context_and_keeps_the_mode():
    model, start = build(**FORMS["sandwich"]), 0
    tokens = model.generate(IDS, 14)
    for end in range(9, 23):
        start = end - 6 if end - start > 12 else start
        assert np.array_equal(tokens[:, end], model(tokens[:, start:end]).numpy()[:, -1].argmax(1))
    assert all(module.training for _, module in model.named_modules())


def gradients(model):
    loss = model.loss(IDS[:, :-1], IDS[:, 1:])
    loss.backward()
    return [loss, *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "strategy", [{"data": "dp", "sequence": True}, {"sharded_parameters": "dp", "vocabulary": "tp"}], ids=str
)
def test_sharding_and_recomputing_change_nothing(form, strategy):
    options = {"attention_dropout": 0.1, "residual_dropout": 0.1, **FORMS[form]}
    strategy = strategy | ({"expert": "dp"} if form == "experts" else {})
    found = gradients(
        tk.parallelize(build(recompute=True, **options), tk.Mesh({"dp": 2, "tp": 2}), tensor="tp", **strategy)
    )
    for got, wanted in zip(found, gradients(build(**options)), strict=True):
        assert_close(got, wanted, terms=TERMS)


def test_large_logits_are_never_whole(monkeypatch):
    expected = gradients(build())
    monkeypatch.setattr(tk.models.decoder, "MAX_WHOLE_LOGITS", 0)
    for got, wanted in zip(gradients(model := build()), expected, strict=True):
        assert_close(got, wanted, terms=TERMS)
    assert "linear_cross_entropy" in str(tk.to_static(model.loss).trace(IDS, IDS).forward)


@pytest.mark.parametrize("mode", MODES)
def test_a_traced_step_equals_eager(mode):
    def scenario(wrap):
        model = tk.parallelize(build(tk.float32, **FORMS["experts"]), tk.Mesh({"ep": 2}), expert="ep")
        step = wrap(training_step(model, tk.nn.AdamW(model.parameters(), lr=0.05)))
        return [*(step(tk.tensor(np.roll(IDS, at), device="cpu")) for at in range(4)), *model.parameters()]

    assert_like_eager(scenario, MODES[mode])


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    model = build(corr_bias=True, **FORMS["experts"])
    model.blocks[1].feed_forward.corr_bias += 0.5
    tk.save_checkpoint(tmp_path / "saved", tk.parallelize(model, tk.Mesh({"ep": 2}), expert="ep"))
    tk.load_checkpoint(tmp_path / "saved", other := tk.models.Decoder(model.config, tk.float64, "cpu"))
    assert_same(other.state_dict().values(), [tk.tensor(each) for each in model.state_dict().values()])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm_placement": "both"}, "norm_placement: got 'both'"),
        ({"router": tk.nn.Dropout()}, "router: got a module"),
        ({"kv_heads": 3}, "kv_heads: got 3"),
        ({"head_size": 5}, "head_size: got 5, wanted an even one"),
        ({"head_size": None, "heads": 6}, "heads: got 6"),
        ({"expert_layers": [2], "experts": 4}, "expert_layers: got 2"),
        ({"latent": LATENT["latent"]}, "latent: wanted as many kv_heads"),
    ],
)
def test_a_bad_config_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(CONFIG, **changes)

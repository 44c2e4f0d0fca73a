"""distilgpt2's real weights against Hugging Face transformers, which computes in float64."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_all_close, parameter_noise
from toolkit.models.gpt2_transformer import hugging_face_name
from toolkit.ops.matmul import launch
from toolkit.ops.matmul.cpu import gemm
from toolkit.ops.matmul.op import matmul_op

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"
# "The quick brown fox jumps over the lazy dog" and "I think that the best way to learn is"
IDS = np.array([[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290], [40, 892, 326, 262, 1266, 835, 284, 2193, 318]])


@pytest.fixture(scope="module")
def peer():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel.from_pretrained(NAME).double().eval()
    ids = torch.tensor(IDS)
    logits = model(ids).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:])  # the model's own is in float32
    loss.backward()
    grads = {name.removeprefix("transformer."): value.grad.numpy() for name, value in model.named_parameters()}
    model.generation_config.eos_token_id = None  # go on past the end of a text, as we do
    greedy = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, do_sample=False)
    return SimpleNamespace(logits=logits.detach().numpy(), loss=loss.item(), grads=grads, greedy=greedy.numpy())


def results(model):
    with tk.no_grad():
        logits = model(IDS)
    loss = model.loss(IDS[:, :-1], IDS[:, 1:])
    loss.backward()
    return [logits, loss, *(parameter.grad for parameter in model.parameters())]


@pytest.fixture(scope="module")
def noises():
    return parameter_noise(lambda: tk.nn.load_gpt2(NAME, "cpu"), results)


def with_running_sums(generator):
    """The cpu's `gemm`, plus the error of adding each element's products up one by one, as a thread of a GPU does.

    Each addition rounds a partial sum, whose mean square is a third of the total's and a sixth of the products'.
    """

    def noisy(ctx, a, b, bias, out, transpose_a, transpose_b, epilogue=None):
        gemm(ctx, a, b, bias, out, transpose_a, transpose_b, epilogue)
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        partial_squares = out**2 / 3 + (a**2 @ b**2) / 6
        rounding = np.finfo(out.dtype).eps / np.sqrt(24)  # typical, relative to the value
        out += rounding * np.sqrt(a.shape[-1] * partial_squares) * generator.standard_normal(out.shape, out.dtype)

    return noisy


@pytest.fixture(scope="module")
def cuda_noises():
    """The cpu starts a new sum every 256 products. Thousands in one sum round more than the parameters do."""
    noisy = with_running_sums(np.random.default_rng(1))
    with mock.patch.object(launch, "gemm_for", lambda family: noisy), mock.patch.object(matmul_op, "plans", {}):
        return parameter_noise(lambda: tk.nn.load_gpt2(NAME, "cpu"), results)


def check(model, peer, noises):
    np.testing.assert_array_equal(model.generate(IDS, 20), peer.greedy)
    found, expected = results(model), [peer.logits, peer.loss]
    for name, parameter in model.named_parameters():
        theirs = peer.grads[hugging_face_name(name)]
        expected.append((theirs.T if "feed_forward." in name else theirs).reshape(parameter.shape))
    assert_all_close(found, expected, noises)
    logits_error = np.abs(found[0].numpy() - peer.logits).max()
    assert logits_error <= 1e-3
    print(f"largest difference in the logits: {logits_error:.1e}")


def test_one_device(peer, device, request):
    noises = request.getfixturevalue("noises" if device == "cpu" else "cuda_noises")
    check(tk.nn.load_gpt2(NAME, device), peer, noises)


def test_a_2x2_mesh(peer, noises):
    model = tk.nn.load_gpt2(NAME, "cpu", tk.Mesh({"dp": 2, "tp": 2}))
    assert model(IDS).placements == [tk.Shard(0), tk.Replicate()]
    check(model, peer, noises)

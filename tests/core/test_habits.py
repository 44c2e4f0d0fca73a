"""What users of NumPy and PyTorch type without thinking."""

import copy
import pickle

import numpy as np
import pytest

import toolkit as tk
from tests.support import assert_close, normal


def test_reductions_take_either_spelling():
    x = tk.tensor(normal(3, 4))
    assert_close(x.sum(dim=1, keepdim=True), normal(3, 4).sum(1, keepdims=True))
    assert_close(np.mean(x, axis=0), normal(3, 4).mean(0))
    with pytest.raises(TypeError, match="got the keyword 'axes'"):
        x.max(axes=0)


def test_a_loss_formats_as_a_number():
    assert f"{tk.tensor(0.12345):.2f}" == "0.12"


def test_to_takes_a_device_or_a_dtype():
    x = tk.tensor([1.0]).requires_grad_()
    assert (x.to(tk.float16).dtype, x.to("meta", np.float64).dtype, x.to("meta").requires_grad) == (
        tk.float16,
        tk.float64,
        True,
    )
    layer = tk.nn.MoE(4, 4, 2, corr_bias=True).to(tk.bfloat16)
    assert (layer.router.dtype, layer.corr_bias.dtype, layer(normal(3, 4, dtype=tk.bfloat16)).dtype) == (
        tk.bfloat16,
        tk.float32,
        tk.bfloat16,
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_copied_model_is_equal_and_apart(duplicate, is_sharded):
    model = tk.nn.Transformer(tk.nn.TransformerConfig(vocabulary=9, width=8, layers=1, heads=2))
    if is_sharded:
        tk.parallelize(model, tk.Mesh({"dp": 2, "tp": 2}), sharded_parameters="dp", tensor="tp")
    twin, ids = duplicate(model), [[1, 2, 3], [4, 5, 6]]
    expected = model(ids).numpy()
    with tk.no_grad():
        model.positions.copy_(0)
    np.testing.assert_array_equal(twin(ids).numpy(), expected)
    assert [each.spec for each in twin.parameters()] == [each.spec for each in model.parameters()]
    assert duplicate(model.to("meta")).positions.device == "meta"

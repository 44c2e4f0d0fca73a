"""`to_torch`: toolkit ops inside PyTorch, eager and compiled."""

import gc
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import toolkit as tk
from tests.peers.to_torch.cases import CASES, IDS, assert_equals_the_toolkit, assert_same, block, dispatch, leaf, numpy
from tests.support import FLOATS, assert_close, exact, leaves, normal
from toolkit.devices import device_problem, get_device
from toolkit.pytorch import to_torch

pytestmark = pytest.mark.slow
needs_emulator = pytest.mark.skipif(bool(device_problem("emulator")), reason="needs NVIDIA's compiler")


def spy_op(seen):
    """A product that notes the addresses of its inputs and its output at each launch."""

    def launch(ctx, x, other, out):
        seen.append((x.ctypes.data, other.ctypes.data, out.ctypes.data))
        np.multiply(x, other, out=out)

    product = tk.Op(
        "product",
        inputs=["x", "other"],
        cpu=launch,
        saves=["x", "other"],
        backward=lambda call, grad: (product(grad, call.other), product(grad, call.x) if call.wants("other") else None),
    )
    return product


def scale_rows_op():
    from numba import cuda

    @cuda.jit
    def kernel(x, weight, y):
        row, column = cuda.blockIdx.x, cuda.threadIdx.x
        if column < x.shape[1]:
            y[row, column] = x[row, column] * weight[row]

    op = tk.Op(
        "scale_rows",
        inputs=["x", "weight"],
        cuda=lambda ctx, x, weight, y: ctx.launch(kernel, x.shape[0], 32, x, weight, y),
        saves=["x", "weight"],
        backward=lambda call, grad: (op(grad, call.weight), (grad * call.x).sum(1)),
    )
    return op


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_the_toolkits(convert, name):
    function, *arrays = CASES[name]
    assert_equals_the_toolkit(convert(function), function, *arrays)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_dtype(convert, dtype):
    arrays = normal(3, 8, dtype=dtype), normal(8, dtype=dtype), normal(8, dtype=dtype, seed=1)
    assert_equals_the_toolkit(convert(tk.ops.layer_norm), tk.ops.layer_norm, *arrays)


def test_gradcheck(torch, convert):
    inputs = [leaf(normal(*shape, dtype=tk.float64)) for shape in [(2, 4), (4,)]]
    with torch._functorch.config.patch(donated_buffer=False):  # gradcheck retains the graph
        assert torch.autograd.gradcheck(convert(tk.ops.layer_norm), inputs)


@needs_emulator
def test_a_cuda_kernel_of_ones_own_runs_on_the_emulator(convert):
    op, x, weight = scale_rows_op(), normal(5, 7), normal(5)
    converted = convert(op, device="emulator")
    assert_equals_the_toolkit(converted, op, x, weight, device="emulator")
    assert_close(numpy(converted(leaf(x), leaf(weight))), exact(x) * exact(weight)[:, None])
    with pytest.raises(NotImplementedError, match="scale_rows: it has no cpu launcher"):
        convert(op)(leaf(x), leaf(weight))


def test_nested_arguments_and_results(torch, convert):
    def function(parts, *, options):
        joined = tk.ops.concatenate(parts, options["axis"]) * options["factor"]
        return {"joined": joined, "others": (joined > 0, joined.detach(), None)}

    a, b = leaf(normal(2, 3)), leaf(normal(2, 1)).detach()
    result = convert(function)([a, b], options={"axis": 1, "factor": 2.0})
    positive, detached, absent = result["others"]
    assert torch.equal(result["joined"], torch.cat([a, b], 1) * 2) and torch.equal(detached, result["joined"])
    assert torch.equal(positive, detached > 0) and absent is None and not detached.requires_grad
    result["joined"].sum().backward()
    assert torch.equal(a.grad, torch.full((2, 3), 2.0)) and b.grad is None


class Pair(NamedTuple):
    double: Any
    rank: int


@dataclass
class Record:
    pair: Pair
    name: str


def test_records_as_results(torch, convert):
    result = convert(lambda x: Record(Pair(x * 2, x.ndim), "twice"))(torch.ones(1))
    assert result == Record(Pair(torch.tensor([2.0]), 1), "twice") and type(result.pair) is Pair


def test_several_outputs_some_of_them_integers(convert):
    arrays = normal(4, 8), normal(4, 3)
    outputs, expected = convert(dispatch)(*map(leaf, arrays)), dispatch(*leaves(arrays, "cpu"))
    assert [each.requires_grad for each in outputs] == [True, True, False, False, False]
    for each, wanted in zip(outputs, expected, strict=True):
        assert_same(each, wanted.numpy())


def test_nothing_is_copied_either_way(torch, convert):
    seen = []
    x, other, grad = leaf(normal(40)), leaf(normal(41)).detach()[1:], torch.ones(40)
    out = convert(spy_op(seen))(x, other)
    out.backward(grad)
    assert seen == [
        (x.data_ptr(), other.data_ptr(), out.data_ptr()),
        (grad.data_ptr(), other.data_ptr(), x.grad.data_ptr()),
    ]
    assert x.untyped_storage().resizable()


def test_strided_and_misaligned_tensors_are_copied(torch, convert):
    seen = []
    x, grad = leaf(normal(4, 3)), torch.arange(4.0).expand(3, 4)
    misaligned = torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1).view(3, 4).fill_(2)
    out = convert(spy_op(seen))(x.T, misaligned)
    out.backward(grad)
    assert torch.equal(out, x.T * 2) and torch.equal(x.grad, grad.T * 2)
    assert misaligned.data_ptr() % 4 and not any(address % 4 for launch in seen for address in launch)


def test_a_lazily_negated_tensor_has_its_values(torch):
    x = torch.tensor([1 + 2j]).conj().imag
    assert x.is_neg() and to_torch(lambda x: x * 2)(x).tolist() == [-4]


def test_a_sparse_gradient_is_sparse_unless_compiled(torch, convert):
    table, theirs, ids = leaf(normal(7, 4)), leaf(normal(7, 4)), leaf(IDS)
    convert(tk.ops.embedding)(ids, table, padding_idx=0, sparse=True).sum().backward()
    torch.nn.functional.embedding(ids, theirs, padding_idx=0, sparse=True).sum().backward()
    assert torch.equal(table.grad.to_dense(), theirs.grad.to_dense())
    assert table.grad.is_sparse == (convert is to_torch)
    if table.grad.is_sparse:
        assert table.grad.coalesce().indices().tolist() == [[1, 3, 6]]


def test_a_sparse_gradient_comes_in(torch):
    table = leaf(normal(7, 4))
    torch.nn.functional.embedding(leaf(IDS), to_torch(lambda x: x * 2)(table), sparse=True).sum().backward()
    assert table.grad[:, 0].tolist() == [2, 4, 0, 4, 0, 0, 2]


def test_dropout_follows_torchs_seed_and_backward_uses_its_bits(torch, convert):
    dropout, x = convert(tk.ops.dropout), torch.ones(400, requires_grad=True)
    torch.manual_seed(3)
    first, second = dropout(x), dropout(x)
    assert set(first.tolist()) == {0, 2} and not torch.equal(first, second)
    for out in (first, second):
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    torch.manual_seed(3)
    assert torch.equal(to_torch(tk.ops.dropout)(x), first)


def test_checkpointing_frees_what_we_saved_and_draws_the_same_bits(torch):
    from torch.utils.checkpoint import checkpoint

    function, x = to_torch(lambda x: tk.ops.dropout(x) * x), torch.ones(1024, requires_grad=True)
    gc.collect()
    pool = get_device("cpu").pool
    before = pool.bytes_in_use
    out = checkpoint(function, x, use_reentrant=False)
    assert pool.bytes_in_use - before == out.nbytes
    out.sum().backward()
    assert torch.equal(x.grad, 2 * out)


def test_a_saved_tensor_that_was_changed_is_refused(convert):
    for changed in ("input", "output"):
        x = leaf(normal(4)) + 1
        out = convert(lambda x: tk.ops.softmax(x * x))(x)
        (x if changed == "input" else out).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@pytest.mark.parametrize("dtype", [tk.bfloat16, tk.float32], ids=str)
def test_a_tensor_that_was_not_saved_may_be_changed(convert, dtype):
    x = leaf(normal(4, dtype=dtype))
    middle = x * 1
    out = convert(lambda x: x + x)(middle)
    middle.zero_()
    out.mul_(3).sum().backward()
    assert x.grad.tolist() == [6] * 4


def test_a_reshape_is_a_view_that_torch_knows_of(torch):
    x = leaf(normal(2, 3))
    middle = x * 1
    flat = to_torch(lambda x: x.reshape(6))(middle)
    assert flat.data_ptr() == middle.data_ptr() and flat._base is middle
    (flat * torch.arange(6)).sum().backward()
    assert x.grad.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert to_torch(tk.ops.dropout)(x, training=False) is x


def test_outputs_that_share_memory(torch, convert):
    def function(x):
        y = tk.ops.exp(x)
        return x, x.reshape(6), y, y, y.reshape(6)

    x = leaf(np.zeros((2, 3), np.float32))
    outputs = convert(function)(x)
    assert [each.sum().item() for each in outputs] == [0, 0, 6, 6, 6]
    sum(each.sum() * 2**power for power, each in enumerate(outputs)).backward()
    assert torch.equal(x.grad, torch.full((2, 3), 31.0))


def test_gradients_share_no_memory(torch, convert):
    for function in (lambda a, b, c: (a + b + c.reshape(2, 3)) * 2, lambda a, b, c: a + b + c.reshape(2, 3)):
        a, b, c, grad = leaf(normal(2, 3)), leaf(normal(2, 3)), leaf(normal(6)), torch.ones(2, 3)
        convert(function)(a, b, c).backward(grad)
        assert len({each.data_ptr() for each in (grad, a.grad, b.grad, c.grad)}) == 4


def test_a_constant_is_returned_as_a_copy_and_checked_in_backward(convert):
    constant = tk.tensor([1.0, 2.0], device="cpu")
    out, same = convert(lambda x: (x * constant, constant))(leaf(normal(2)))
    same.zero_()
    assert constant.tolist() == [1, 2]
    constant.copy_(5)
    with pytest.raises(RuntimeError, match="changed in place after the forward"):
        out.sum().backward()


def test_a_change_of_python_state_reaches_the_next_call_only(convert):
    state = {"factor": 2.0}
    function, x = convert(lambda x: x * state["factor"]), leaf(np.ones(1, np.float32))
    first = function(x)
    state["factor"] = 3.0
    second = function(x)
    first.backward()
    assert (first.item(), second.item(), x.grad.item()) == (2, 3, 2)


def test_the_pool_lends_no_block_that_torch_holds_and_nothing_leaks(torch, convert):
    function, x, weight = convert(block), leaf(normal(2, 3, 8)), leaf(normal(8, 4))
    held = function(x, weight).detach()[1:]
    expected, pool, in_use = held.clone(), get_device("cpu").pool, set()
    function(x * 1, weight).sum().backward()
    gc.collect()
    gc.disable()  # a cycle would be a leak until the next collection
    try:
        for step in range(30):
            function(x * step, weight).sum().backward()
            function(x * step, weight)
            in_use.add(pool.bytes_in_use)
    finally:
        gc.enable()
    assert torch.equal(held, expected) and len(in_use) == 1


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_without_gradients(torch, convert, mode):
    function, x = convert(tk.ops.tanh), leaf(normal(5))
    with getattr(torch, mode)():
        out = function(function(x))
    assert not out.requires_grad
    assert_same(out, tk.ops.tanh(tk.ops.tanh(tk.tensor(normal(5), device="cpu"))).numpy())


def test_retain_graph(torch):
    x = leaf(normal(2, 3, 8))
    with tk.no_grad():  # PyTorch's mode decides, not ours
        loss = to_torch(block)(x, leaf(normal(8, 4))).sum()
    first, second = torch.autograd.grad(loss, x, retain_graph=True)[0], torch.autograd.grad(loss, x)[0]
    assert torch.equal(first, second) and first.abs().min() > 0
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_other_derivatives_are_refused(torch):
    tanh, x = to_torch(tk.ops.tanh), leaf(normal(3))
    with pytest.raises(RuntimeError, match="tanh: it has no second derivative"):
        torch.autograd.grad(tanh(x).sum(), x, create_graph=True)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        tanh(forward_ad.make_dual(x.detach(), torch.ones(3)))


def test_eager_code_may_read_values():
    cube = tk.Op(
        "cube",
        inputs=["x"],
        numpy=lambda x: x**3,
        saves=["x"],
        backward=lambda call, grad: 3 * call.x.numpy() ** 2 * grad.numpy(),
    )
    x = leaf(np.array([2.0]))
    to_torch(lambda x: cube(x) if x.item() > 0 else x)(x).backward()
    assert x.grad.item() == 12


def test_writes_in_place_are_refused(torch, convert):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="writes in place to an argument"):
        convert(lambda x: x.reshape(3, 1).copy_(0))(x)
    assert x.tolist() == [1, 1, 1]
    assert convert(lambda x: x.clone().copy_(4))(x).tolist() == [4, 4, 4]
    op = tk.Op("careless", inputs=["x"], numpy=lambda x: x, backward=lambda call, grad: grad.copy_(0))
    with pytest.raises(RuntimeError, match="writes in place to the gradient"):
        convert(op)(leaf(normal(3))).sum().backward()


def test_toolkit_state_is_updated_only_in_eager_code(torch):
    total = tk.tensor([0.0], device="cpu")
    function = to_torch(lambda x: total.copy_(total + x))
    assert [function(torch.ones(1)).item() for _ in range(2)] == [1, 2]
    with pytest.raises(RuntimeError, match="updates a toolkit tensor that it closes over"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(1))


def test_trainable_tensors_in_a_closure_are_refused(torch, convert):
    ours, theirs = tk.tensor([3.0], device="cpu", requires_grad=True), torch.full((1,), 2.0, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"toolkit tensor of shape \(1,\) that requires a gradient"):
        convert(lambda x: x * ours)(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"torch tensor of shape \(1,\) that requires a gradient"):
        convert(lambda x: x * theirs)(torch.ones(1))
    ours.requires_grad_(False), theirs.requires_grad_(False)
    function = convert(lambda x: x * ours * theirs)
    assert function(torch.ones(1)).item() == 6
    theirs.fill_(4)
    assert function(torch.ones(1)).item() == 12


def test_bad_arguments(torch):
    matmul, x = to_torch(tk.ops.matmul), torch.ones(2, 2)
    for arguments, message in [
        ((x.numpy(), x.numpy()), "matmul: got no torch tensor"),
        ((x, x.to("meta")), "matmul: got tensors on cpu and on meta"),
        ((x, x.to(torch.int16)), "matmul: got a tensor of dtype torch.int16"),
        ((x, x.to_sparse()), "matmul: got a sparse or nested tensor"),
        ((x, torch.ones(3, 3)), r"matmul: .*\(3, 3\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            matmul(*arguments)
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError, match="device='cpu' wants them on cpu"):
        to_torch(tk.ops.tanh, device="cpu")(torch.empty(2, device="cuda"))
    with pytest.raises(ValueError, match="device: got 'gpu'"):
        to_torch(tk.ops.matmul, device="gpu")
    with pytest.raises(ValueError, match="returned a tensor on Mesh"):
        to_torch(lambda x: x + tk.shard(normal(2, 2), tk.Mesh({"a": 2}), [tk.Shard(0)], "cpu"))(x)


def test_meta_tensors_give_shapes(torch):
    out = to_torch(block)(torch.empty(2, 3, 8, device="meta"), torch.empty(8, 4, device="meta"))
    assert out.is_meta and out.shape == (6, 4)


@needs_emulator
def test_the_examples_in_the_docs_run(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text("utf-8")
    code = "\n".join(re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    assert "assert" in code
    (script := tmp_path / "examples.py").write_text(code, "utf-8")
    exec(compile(code, script, "exec"), {"__name__": "examples"})


@pytest.mark.slow
def test_a_change_of_float32_precision_reaches_the_next_call(torch, convert):
    if problem := device_problem("emulator"):
        pytest.skip(problem)
    product, tie = convert(tk.ops.matmul, device="emulator"), torch.eye(8) * (1 + 2**-11)
    try:
        for precision, other, wanted in [("high", "highest", 1 + 2**-10), ("highest", "high", 1 + 2**-11)] * 2:
            tk.set_float32_matmul_precision(precision)
            out = product(x := tie.clone().requires_grad_(), torch.eye(8))
            tk.set_float32_matmul_precision(other)
            out.backward(tie)
            assert (out[0, 0].item(), x.grad[0, 0].item()) == (wanted, wanted)
    finally:
        tk.set_float32_matmul_precision("highest")

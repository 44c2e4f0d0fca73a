"""PaddlePaddle, in eager mode."""

import paddle
from paddle.nn import functional

from cpu_workloads import inputs
from cpu_workloads.inputs import BATCH, HEAD_SIZE, HEADS, LENGTH, TOKENS, WIDTH
from toolkit.devices.threads import THREADS

paddle.base.core.set_num_threads(THREADS)
FUTURE = paddle.triu(paddle.full([LENGTH, LENGTH], float("-inf")), 1)


def step_of(function, arrays):
    *leaves, out_grad = (paddle.to_tensor(array, stop_gradient=array.dtype.kind != "f") for array in arrays)
    with_grad = [leaf for leaf in leaves if not leaf.stop_gradient]
    return {"eager": lambda: [out := function(*leaves), *paddle.grad(out, with_grad, out_grad)]}


def to_numpy(workload, value):
    return value.numpy()


def attend(q, k, v, rate=0.0):
    scores = paddle.matmul(q * HEAD_SIZE**-0.5, k, transpose_y=True) + FUTURE
    return functional.dropout(functional.softmax(scores), rate) @ v


def layer_norm():
    return step_of(lambda x, scale, bias: functional.layer_norm(x, WIDTH, scale, bias), inputs.layer_norm())


def attention():
    return step_of(attend, inputs.attention())


def block(rate=0.0):
    def function(x, scale, bias, qkv_weight, qkv_bias, out_weight, out_bias):
        qkv = functional.linear(functional.layer_norm(x, WIDTH, scale, bias), qkv_weight, qkv_bias)
        heads = qkv.reshape([BATCH, LENGTH, 3, HEADS, -1]).transpose([2, 0, 3, 1, 4]).unbind(0)
        mixed = attend(*heads, rate).transpose([0, 2, 1, 3]).flatten(2)
        return x + functional.dropout(functional.linear(mixed, out_weight, out_bias), rate)

    return step_of(function, inputs.block())


def mixture():
    x, answers, _, slots_grad, out_grad, weights, slots, choices, is_filled = map(paddle.to_tensor, inputs.mixture())
    tokens, (first, second), take = choices // 2, (column.clone() for column in slots.unbind(1)), paddle.gather

    def step():
        pairs = take(answers, slots.flatten()).reshape([TOKENS, 2, WIDTH])
        return [
            take(x, tokens).multiply_(is_filled),
            paddle.bmm(weights.unsqueeze(1), pairs),
            take(slots_grad, first).add_(take(slots_grad, second)),
            take(out_grad, tokens).multiply_(take(weights.reshape([-1, 1]), choices) * is_filled),
            paddle.bmm(pairs, out_grad.unsqueeze(2)),
        ]

    return {"by hand": step}


def dense_embedding():
    return step_of(lambda table, ids: functional.embedding(ids, table), inputs.embedding())


def sparse_embedding():
    table, ids, out_grad = map(paddle.to_tensor, inputs.embedding())

    def step():  # sparse=True would leave repeated rows unmerged
        rows, places = paddle.unique(ids, return_inverse=True)
        return [functional.embedding(ids, table), paddle.scatter_nd(places.unsqueeze(1), out_grad, [len(rows), WIDTH])]

    return {"by hand": step}

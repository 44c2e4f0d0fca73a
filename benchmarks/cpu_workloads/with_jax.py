"""JAX, with each whole step under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np

from cpu_workloads import inputs
from cpu_workloads.inputs import BATCH, HEAD_SIZE, HEADS, LENGTH, TOKENS


def jitted(function, arrays):
    compiled, arguments = jax.jit(function), [jnp.array(array) for array in arrays]
    return lambda: jax.block_until_ready(compiled(*arguments))


def step_of(function, arrays):
    def step(*arguments):
        out, backward = jax.vjp(function, *arguments[:-1])
        return [out, *backward(arguments[-1])]

    return jitted(step, arrays)


def to_numpy(workload, value):
    array = np.asarray(value)
    return array[array.any(axis=1)] if workload == "sparse_embedding" else array


def normalise(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * scale + bias


def drop(x, rate, key):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0) if rate else x


def attend(q, k, v, rate=0.0, key=None):
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), q @ k.swapaxes(2, 3) * HEAD_SIZE**-0.5, -jnp.inf)
    return drop(jax.nn.softmax(scores), rate, key) @ v


def layer_norm():
    return {"vjp": step_of(normalise, inputs.layer_norm())}


def attention():
    def native(*qkv):
        return jax.nn.dot_product_attention(*(each.swapaxes(1, 2) for each in qkv), is_causal=True).swapaxes(1, 2)

    return {"matmuls": step_of(attend, inputs.attention()), "native": step_of(native, inputs.attention())}


def block(rate=0.0):
    def step(seed, *arguments):
        first_key, second_key = jax.random.split(jax.random.key(seed))

        def function(x, scale, bias, qkv_weight, qkv_bias, out_weight, out_bias):
            qkv = (normalise(x, scale, bias) @ qkv_weight + qkv_bias).reshape(BATCH, LENGTH, 3, HEADS, -1)
            mixed = attend(*qkv.transpose(2, 0, 3, 1, 4), rate, first_key).swapaxes(1, 2).reshape(x.shape)
            return x + drop(mixed @ out_weight + out_bias, rate, second_key)

        out, backward = jax.vjp(function, *arguments[:-1])
        return [out, *backward(arguments[-1])]

    return {"vjp": jitted(step, [0, *inputs.block()])}


def mixture():
    def step(x, answers, gates, slots_grad, out_grad, weights, slots, choices, is_filled):
        tokens, (first, second) = choices // 2, slots.T
        return [
            x[tokens] * is_filled,
            answers[first] * weights[:, :1] + answers[second] * weights[:, 1:],
            slots_grad[first] + slots_grad[second],
            out_grad[tokens] * (weights.ravel()[choices, None] * is_filled),
            (answers[slots] * out_grad[:, None]).sum(2),
        ]

    return {"by hand": jitted(step, inputs.mixture())}


def dense_embedding():
    return {
        "by hand": jitted(
            lambda table, ids, grad: [table[ids], jnp.zeros_like(table).at[ids].add(grad)], inputs.embedding()
        )
    }


def sparse_embedding():
    def step(table, ids, out_grad):  # shapes are static, so the rows are padded with zeros
        places = jnp.unique(ids, return_inverse=True, size=TOKENS, fill_value=-1)[1]
        return [table[ids], jax.ops.segment_sum(out_grad, places, TOKENS)]

    return {"by hand": jitted(step, inputs.embedding())}


def matmul():
    return {"native": jitted(lambda a, b: [a @ b], inputs.matmul())}

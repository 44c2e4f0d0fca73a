"""The toolkit, through its public API."""

import numpy as np

import toolkit as tk
from cpu_workloads import inputs


def tensors(arrays):
    return [tk.tensor(array, device="cpu") for array in arrays]


def step_of(function, arrays):
    *leaves, out_grad = tensors(arrays)
    leaves_with_grad = [leaf for leaf in leaves if leaf.dtype == tk.float32]
    for leaf in leaves_with_grad:
        leaf.requires_grad = True

    def step():
        for leaf in leaves_with_grad:
            leaf.grad = None
        out = function(*leaves)
        out.backward(out_grad)
        return [out, *(leaf.grad for leaf in leaves_with_grad)]

    return {"public": step}


def to_numpy(workload, value):
    if isinstance(value, tk.SelectedRows):
        return value.value.numpy()
    return value.numpy().swapaxes(1, 2) if workload == "attention" else value.numpy()


def layer_norm():
    return step_of(tk.ops.layer_norm, inputs.layer_norm())


def rms_norm():
    return step_of(tk.ops.rms_norm, inputs.rms_norm())


def swiglu():
    return step_of(tk.ops.swiglu, inputs.swiglu())


def dropless():
    sizes = inputs.WIDTH, inputs.EXPERT_HIDDEN, inputs.MANY_EXPERTS, inputs.CHOSEN
    layer = tk.nn.MoE(*sizes, None, device="cpu", router=tk.nn.TopK(normalize=True), activation="swiglu")
    x, *weights, out_grad = inputs.dropless()
    layer.load_state_dict(dict(zip(["router", "gate_weight", "up_weight", "down_weight"], weights, strict=True)))
    through_x = step_of(layer, [x, out_grad])["public"]

    def step():
        layer.zero_grad()
        return [*through_x(), layer.router.grad]

    return {"public": step}


def attention():
    return step_of(
        lambda *qkv: tk.ops.attention(*qkv, causal=True), [each.swapaxes(1, 2) for each in inputs.attention()]
    )


def block(rate=0.0):
    settings = {"num_heads": inputs.HEADS, "transpose_qkv_wb": True, "pre_layer_norm": True, "causal": True}
    names = ("x", "ln_scale", "ln_bias", "qkv_weight", "qkv_bias", "out_linear_weight", "out_linear_bias")

    def function(*leaves):
        named = dict(zip(names, leaves, strict=True))
        return tk.ops.fused_attention(**named, **settings, dropout_rate=rate, attn_dropout_rate=rate)

    return step_of(function, inputs.block())


def mixture():
    """Dispatch always routes, so this is timed with the routing even where the peers are given it."""
    x, answers, gates, slots_grad, out_grad = tensors(inputs.mixture()[:5])
    answers, slots_grad = (each.reshape(inputs.EXPERTS, inputs.CAPACITY, -1) for each in (answers, slots_grad))
    x.requires_grad = answers.requires_grad = True

    def step():
        x.grad = answers.grad = None
        slots, weights, scatter_index, _, _ = tk.ops.moe_gate_dispatch(x, gates, k=2, capacity=inputs.CAPACITY)
        weights = weights.detach()
        weights.requires_grad = True
        out = tk.ops.moe_combine(answers, weights, scatter_index)
        out.backward(out_grad)
        slots.backward(slots_grad)
        return [slots, out, x.grad, answers.grad, weights.grad]

    return {"public": step}


routed_mixture = mixture


def dense_embedding():
    return step_of(lambda table, ids: tk.ops.embedding(ids, table), inputs.embedding())


def sparse_embedding():
    return step_of(lambda table, ids: tk.ops.embedding(ids, table, sparse=True), inputs.embedding())


def gpt2():
    return training_step(tk.nn.load_gpt2(inputs.GPT2, "cpu"))


def smollm2():
    return training_step(tk.models.from_pretrained(inputs.SMOLLM2, "cpu"))


def decoding():
    model = tk.models.from_pretrained(inputs.SMOLLM2, "cpu")
    return {"public": lambda: tensors(model.generate(inputs.PROMPT, inputs.NEW_TOKENS).T)}


def training_step(model):
    batch = tensors(inputs.sequences(model.config.vocabulary))
    optimizer = tk.nn.AdamW(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss = model.loss(*batch)
        loss.backward()
        optimizer.step()
        return [loss, model.norm.weight.grad]

    return {"public": step}


def matmul():
    a, b = tensors(inputs.matmul())
    return {"public": lambda: [a @ b]}


def copy():
    """A lookup of every row in order prefetches and writes past the caches, which can beat the C library's copy."""
    rows = inputs.COPY_BYTES // 4096
    source, target, ids = tensors([*[np.ones((rows, 1024), np.float32)] * 2, np.arange(rows)])
    return {"public": lambda: [target.copy_(source)], "streamed": lambda: [tk.ops.embedding(ids, source)]}

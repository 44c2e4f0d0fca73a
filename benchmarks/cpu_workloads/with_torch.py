"""PyTorch. `wrap` is the identity for eager mode, and the worker replaces it with `torch.compile`."""

import numpy as np
import torch
from torch.nn import functional

from cpu_workloads import inputs
from cpu_workloads.inputs import BATCH, CAPACITY, EXPERTS, HEADS, LENGTH, TOKENS, WIDTH


def wrap(function):
    return function


def tensors(arrays):
    return [torch.tensor(array) for array in arrays]


def step_of(function, arrays):
    *leaves, out_grad = tensors(arrays)
    with_grad, function = [leaf.requires_grad_() for leaf in leaves if leaf.is_floating_point()], wrap(function)
    return lambda: [out := function(*leaves), *torch.autograd.grad(out, with_grad, out_grad)]


def to_numpy(workload, value):
    return (value.values() if value.is_sparse else value).detach().numpy()


def layer_norm():
    return {"native": step_of(lambda x, *affine: functional.layer_norm(x, (WIDTH,), *affine), inputs.layer_norm())}


def rms_norm():
    return {"native": step_of(lambda x, scale: functional.rms_norm(x, (WIDTH,), scale, 1e-6), inputs.rms_norm())}


def swiglu():
    return {"native": step_of(lambda gate, up: functional.silu(gate) * up, inputs.swiglu())}


def dropless():
    """transformers' layer, with a loop over the experts and with PyTorch's grouped product."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    x, router, gate, up, down, out_grad = tensors(inputs.dropless())
    state = {"gate.weight": router.T, "experts.gate_up_proj": torch.cat([gate, up], 2).mT, "experts.down_proj": down.mT}
    sizes = {"hidden_size": WIDTH, "intermediate_size": inputs.EXPERT_HIDDEN, "num_local_experts": inputs.MANY_EXPERTS}

    def step_with(implementation):
        config = MixtralConfig(**sizes, num_experts_per_tok=inputs.CHOSEN, experts_implementation=implementation)
        layer = MixtralSparseMoeBlock(config)
        layer.load_state_dict(state)

        def step():
            out = layer(x.requires_grad_())
            x_grad, router_grad, *_ = torch.autograd.grad(out, [x, *layer.parameters()], out_grad)
            return [out, x_grad, router_grad.T]

        return step

    return {name: step_with(name) for name in ("eager", "grouped_mm")}


def attend(q, k, v, rate=0.0):
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)


def attention():
    return {"native": step_of(attend, inputs.attention())}


def block(rate=0.0):
    def function(x, scale, bias, qkv_weight, qkv_bias, out_weight, out_bias):
        qkv = functional.linear(functional.layer_norm(x, (WIDTH,), scale, bias), qkv_weight.T, qkv_bias)
        heads = [part.transpose(1, 2) for part in qkv.view(BATCH, LENGTH, 3, HEADS, -1).unbind(2)]
        mixed = attend(*heads, rate).transpose(1, 2).flatten(2)
        return x + functional.dropout(functional.linear(mixed, out_weight.T, out_bias), rate)

    return {"native": step_of(function, inputs.block())}


def route(gates):
    weights, chosen = gates.topk(2)
    queue = chosen.T.flatten()
    places = (queue == torch.arange(EXPERTS)[:, None]).cumsum(1).gather(0, queue[None])[0] - 1
    slots = (queue * CAPACITY + places).view(2, -1).T.contiguous()
    choices = torch.zeros(EXPERTS * CAPACITY, dtype=torch.int64).scatter_(0, slots.flatten(), torch.arange(2 * TOKENS))
    return weights, slots, choices, torch.zeros(EXPERTS * CAPACITY).scatter_(0, slots.flatten(), 1.0)[:, None]


def mixture(routes=False):
    """Both backward passes are written by hand, which is about twice as fast as autograd."""
    x, answers, gates, slots_grad, out_grad, *given = tensors(inputs.mixture())
    starts, token_of_choice = torch.arange(0, 2 * TOKENS, 2), torch.arange(2 * TOKENS) // 2

    def bag(table, rows, weights=None):
        return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)

    def with_bags():
        weights, slots, choices, is_filled = route(gates) if routes else given
        tokens, dots = choices[:, None] // 2, torch.ops.aten._embedding_bag_per_sample_weights_backward
        forward = [bag(x, tokens, is_filled), bag(answers, slots, weights)]
        answers_grad = bag(out_grad, tokens, weights.flatten()[choices, None] * is_filled)
        weights_grad = dots(out_grad, answers, slots.flatten(), starts, token_of_choice, 0)
        return [*forward, bag(slots_grad, slots), answers_grad, weights_grad]

    def with_indexing():
        weights, slots, choices, is_filled = route(gates) if routes else given
        first, second = slots.unbind(1)
        forward = [x[choices // 2] * is_filled, answers[first] * weights[:, :1] + answers[second] * weights[:, 1:]]
        answers_grad = out_grad[choices // 2] * (weights.flatten()[choices, None] * is_filled)
        weights_grad = (answers[slots] * out_grad[:, None]).sum(2)
        return [*forward, slots_grad[first] + slots_grad[second], answers_grad, weights_grad]

    compiled = wrap(with_indexing)
    return {"bags": with_bags} if compiled is with_indexing else {"indexing": compiled}


def routed_mixture():
    return mixture(routes=True)


def dense_embedding():
    return {"native": step_of(lambda table, ids: functional.embedding(ids, table), inputs.embedding())}


def sparse_embedding():
    table, ids, out_grad = tensors(inputs.embedding())
    native = step_of(lambda table, ids: functional.embedding(ids, table, sparse=True), inputs.embedding())

    def with_bags():
        in_order, order = ids.sort(stable=True)
        counts = in_order.unique_consecutive(return_counts=True)[1]
        sums = functional.embedding_bag(order, out_grad, counts.cumsum(0) - counts, mode="sum")
        return [functional.embedding(ids, table), sums]

    return {"native": lambda: [(results := native())[0], results[1].coalesce()], "bags": with_bags}


def pretrained(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def gpt2():
    return training_step(model := pretrained(inputs.GPT2), model.transformer.ln_f)


def smollm2():
    return training_step(model := pretrained(inputs.SMOLLM2), model.model.norm)


def decoding():
    model, prompt = pretrained(inputs.SMOLLM2), torch.tensor(inputs.PROMPT)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": inputs.NEW_TOKENS, "eos_token_id": None}
    return {"transformers": lambda: list(model.generate(prompt, **options).T)}


def training_step(model, last_norm):
    ids, labels = tensors(inputs.sequences(model.config.vocab_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        return [loss, last_norm.weight.grad]

    return {"transformers": step}


def matmul():
    a, b = tensors(inputs.matmul())
    out = a @ b
    return {"native": lambda: [torch.mm(a, b, out=out)]}


def copy():
    source, target = tensors([np.ones(inputs.COPY_BYTES // 4, np.float32)] * 2)
    return {"native": lambda: [target.copy_(source)]}

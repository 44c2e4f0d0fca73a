import functools

import numpy as np
from scipy import special

from tests.ops.row import Row
from toolkit.ops.matmul.feed_forward import activate, project


def einsum(equation, *shapes):
    reference = functools.partial(np.einsum, equation)
    return Row(equation, lambda lib, *operands: lib.einsum(equation, *operands), reference, *shapes, exact=True)


def product(name, formula, *shapes, **attrs):
    def ours(lib, *operands):
        return lib.ops.matmul(*operands, **attrs)

    return Row(name, ours, formula, *shapes, torch=lambda lib, *operands: formula(*operands))


def feed_forward(lib, x, up, up_bias, down, down_bias, gate=None):
    return project(activate(x, up, up_bias, gate), down, down_bias)


def feed_forward_reference(x, up, up_bias, down, down_bias, gate=None):
    hidden = (x @ up.mT + up_bias).rounded()
    if gate is None:
        activated = hidden * special.expit((hidden + 0.044715 * hidden**3) * np.sqrt(8 / np.pi))
    else:
        activated = gate * special.expit(gate) * hidden
    return activated.rounded() @ down.mT + down_bias


FEED_FORWARD = (3, 4, 6), (8, 6), (8,), (5, 8), (5,)

ROWS = [
    Row("feed-forward with GELU", feed_forward, feed_forward_reference, *FEED_FORWARD, torch=False),
    Row("feed-forward with SwiGLU", feed_forward, feed_forward_reference, *FEED_FORWARD, (3, 4, 8), torch=False),
    product("with a bias", lambda a, b, bias: a @ b + bias, (4, 6), (6, 5), (5,)),
    product("with a shared bias", lambda a, b, bias: a @ b + bias, (3, 4, 6), (3, 6, 5), (5,)),
    product("batched and transposed", lambda a, b: a @ b.mT, (3, 4, 6), (3, 5, 6), transpose_b=True),
    einsum("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
    einsum("bld,dnh->bnlh", (2, 4, 5), (5, 3, 2)),
    einsum("kji,jkl", (2, 3, 4), (3, 2, 5)),
    einsum("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
    einsum("i,j", (3,), (4,)),
    einsum("i,i", (5,), (5,)),
    einsum("ij,j,jk,->k", (3, 4), (4,), (4, 2), ()),
    einsum("bi,bi->b", (3, 1), (3, 4)),
    einsum("iji->ji", (3, 2, 3)),
    einsum("ii", (3, 3)),
    einsum("a B -> B", (3, 4)),
]

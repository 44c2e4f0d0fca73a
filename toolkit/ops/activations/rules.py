"""Any split works. None of these functions is linear, so a partial x is reduced first."""

from toolkit.sharding import einsum_rule

activation = einsum_rule("...->...")
activation_grad = einsum_rule("...,...->...")

"""A row stays whole, and any other axis may be split."""

from toolkit.sharding import einsum_rule

softmax = einsum_rule("...1->...1")
softmax_grad = einsum_rule("...1,...1->...1")

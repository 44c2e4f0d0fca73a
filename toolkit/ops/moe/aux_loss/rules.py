"""Each token shard weighs its own gates by the counts of all shards, so only the counts are reduced."""

from toolkit.sharding import einsum_rule

loss = einsum_rule("se,e->", whole="e")
loss_grad = einsum_rule("se,e,->se", whole="e")

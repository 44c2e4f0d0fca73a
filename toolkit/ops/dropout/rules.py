"""The mask depends on global position alone, so any split works, and a partial sum may be masked term by term."""

from toolkit.sharding import einsum_rule

dropout = einsum_rule("...,1->...", linear=(0,))

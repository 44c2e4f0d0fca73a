"""Stacks the weights and the biases of q, k and v, so that one product gives what `packed_attention` reads."""

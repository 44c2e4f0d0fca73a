"""Attention on Hopper, after FlashAttention-3 (Shah et al., 2024), with the arithmetic of the portable kernels."""

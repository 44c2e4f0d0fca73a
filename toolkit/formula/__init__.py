"""Scalar Python functions as straight-line code, from which the op builders make CUDA and cpu kernels.

Numba would compile ``1 / (1 + math.exp(-x))`` in float64, and on a CPU an element at a time. So a formula is run once
on symbols instead (`tracing`), and what it computed (`graph`) is emitted for one dtype and one vector width (`emit`).
"""

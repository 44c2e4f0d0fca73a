"""Optimizer steps, gradient clipping and gradient sums."""

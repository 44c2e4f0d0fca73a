"""Mixtures of experts: dispatch, combine and the auxiliary loss."""

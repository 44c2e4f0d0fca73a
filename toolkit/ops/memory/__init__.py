"""Filling, copying and overwriting whole tensors."""

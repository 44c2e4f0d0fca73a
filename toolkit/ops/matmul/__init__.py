"""Batched matrix products, with optional transposes and bias."""

"""Spreads a model over a mesh."""

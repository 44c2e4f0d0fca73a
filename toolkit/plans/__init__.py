"""Parallel strategies, and what they cost."""

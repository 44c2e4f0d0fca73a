"""Elementwise arithmetic with broadcasting, and casts."""

"""Adds to a 16-bit tensor without losing what rounding takes away."""

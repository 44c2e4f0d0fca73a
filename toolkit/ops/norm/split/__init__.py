"""Norms whose normalised axis is split."""

"""Writes new keys and values into a preallocated cache."""

"""Stable counting and sorting of integer keys, which gate dispatch and the embedding gradient are built on."""

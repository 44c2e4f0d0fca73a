"""Looks up rows of a table, with a dense or a sparse gradient."""

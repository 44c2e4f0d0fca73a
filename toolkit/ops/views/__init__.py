"""Reshape, transpose, slice, concatenate and broadcast. All but reshape are strided copies."""

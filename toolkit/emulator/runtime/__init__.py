"""The native core, written in Numba: it schedules warps, and resolves, counts and checks their accesses.

`native.py` imports these modules only when their object code is not in the cache.
"""

"""Sorts and scans. Gate dispatch and the embedding gradient are built on the radix sort in `cuda.py` and `cpu.py`."""

"""Reading and writing at positions that a tensor of integers holds: gather, scatter, one-hot and ``x[indices]``."""

"""What `cpu` kernels are written with."""

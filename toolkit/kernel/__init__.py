"""What CUDA kernels are written with."""

"""What `gpu.py` runs, in a child process: `kernels`, `steps` and the cost of a launch, through `bench`."""

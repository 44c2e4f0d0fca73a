"""Layer norm, and `fast_ln`, which keeps 1 / sqrt(variance + epsilon) in place of the variance."""

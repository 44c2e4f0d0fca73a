"""Sum, mean and max over axes."""

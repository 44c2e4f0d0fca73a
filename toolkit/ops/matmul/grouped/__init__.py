"""A matrix product in which each run of rows has a matrix of its own."""

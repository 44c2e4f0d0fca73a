"""A whole attention block, made of other ops, so that it inherits their kernels and sharding rules."""

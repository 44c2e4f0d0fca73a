"""Context parallelism: attention over a length that is split between devices, by a ring or as in Ulysses."""

"""Cross-entropy from logits, with no probabilities stored and no gathering of a split vocabulary."""

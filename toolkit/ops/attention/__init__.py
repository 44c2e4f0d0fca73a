"""Flash attention: tiled, with an online softmax, so that memory is linear in the length."""

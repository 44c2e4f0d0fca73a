"""Random tensors. An element depends on the key and its flat global position alone, so no device or mesh changes it."""

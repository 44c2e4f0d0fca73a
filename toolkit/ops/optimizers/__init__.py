"""Parameter updates, in place."""

"""Brings the experts' outputs back to their tokens, as a weighted sum."""

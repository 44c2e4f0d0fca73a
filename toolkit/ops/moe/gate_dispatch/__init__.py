"""Picks each token's k experts, and copies the token into their rows of a buffer, as far as their capacity allows."""

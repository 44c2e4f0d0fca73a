"""Gives rows of the experts' buffer to the choices of any router, and copies the tokens there."""

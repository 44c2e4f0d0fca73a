"""Dropout, with a mask that is drawn again from its key and never stored."""

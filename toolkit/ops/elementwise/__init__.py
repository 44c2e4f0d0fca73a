"""Arithmetic, logic and functions of one element. All but `cast` are declarations for `tk.elementwise`."""

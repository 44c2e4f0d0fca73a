"""Whole ops from scalar formulas: `tk.elementwise`, `tk.rowwise` and `tk.reduction`."""

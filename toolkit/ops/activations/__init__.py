"""Functions of one element: GELU, ReLU, exp, log, tanh, sqrt and powers."""

"""Bias, dropout, residual and an optional layer norm, in one kernel each way."""

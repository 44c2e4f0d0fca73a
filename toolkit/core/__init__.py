"""Tensors, ops and the tape. Every op call goes through `toolkit.core.apply.apply`."""

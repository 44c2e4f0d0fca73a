"""Reporting a bad value, such as an id out of range, through the error record."""

from numba import cuda
from numpy import int64

from toolkit.kernel.indices import device_function


@device_function
def report_error(errors, code, first, second, third):
    """Set the error record, unless another thread has. The three integers fill the fields of the code's message."""
    if cuda.atomic.cas(errors, 0, int64(0), int64(code)) == 0:
        errors[1], errors[2], errors[3] = first, second, third

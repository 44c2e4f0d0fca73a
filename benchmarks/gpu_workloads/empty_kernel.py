"""Apart from the rest, which must load where numba-cuda does not, to say so."""

from numba import cuda


@cuda.jit
def nothing(array):
    pass

cimport cython

from workbench.common cimport cpython
from workbench.torchapi cimport tensors

cdef bint _is_still(tuple known, storage, path) except -1

@cython.locals(norm=double, peak=double)
cdef _gradient_of(numbers, double scale)

from workbench.common cimport cpython

cdef double _norm_of(tensor) except -1
cdef bint _is_surely_finite(tensor, state) except -1

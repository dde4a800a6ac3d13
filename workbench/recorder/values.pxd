from workbench.common cimport cpython

cdef bint _is_surely_finite(tensor, state) except -1

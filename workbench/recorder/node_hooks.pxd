cimport cython

@cython.final
cdef class HookedPass:
    cdef object _backward, _nodes, _probes, _hooks
    cdef set _functions_seen
    cdef readonly dict running
    cdef readonly list graphless

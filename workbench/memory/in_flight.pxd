cimport cython

@cython.final
cdef class InFlight:
    cdef object _allocations
    cdef dict _waiting, _in_use
    cdef list _summed

    cdef _release_summed(self)
    cdef _acquire(self, state, node, op)
    cdef _release(self, allocation)

cdef _bytes_under(state)

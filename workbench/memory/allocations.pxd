cimport cython

from workbench.common cimport cpython

@cython.final
cdef class Allocations:
    cdef readonly dict live, by_impl
    cdef public object ended
    cdef public Py_ssize_t most_live
    cdef dict _savings, _aliases, _emptied
    cdef list _freed
    cdef object _exported, _on_freed

    cpdef settle(self, moment=*)
    cpdef end(self, allocation, moment)
    cpdef note(self, state, op, was_made)
    cpdef end_saving(self, node_id, moment)
    cdef _watch(self, target, key, record)

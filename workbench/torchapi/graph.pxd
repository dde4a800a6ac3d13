cimport cython

from workbench.common cimport cpython

cpdef saving_node(node)

@cython.locals(slots=list)
cpdef list saved_slots(node)

@cython.final
@cython.no_gc
cdef class HookHandle:
    cdef object _hooks, _key

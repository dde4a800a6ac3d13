cimport cython

from workbench.common cimport cpython

cpdef saving_node(node)

@cython.locals(slots=list)
cpdef list saved_slots(node)

@cython.final
cdef class NodeHooks:
    cdef list _tables, _keys

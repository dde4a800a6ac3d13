cimport cython

from workbench.common cimport cpython

cdef dict _originals
cdef object tick

@cython.final
cdef class CalledModule:
    cdef readonly object id, called_at, module, path
    cdef readonly CalledModule caller
    cdef readonly bint is_model
    cdef object _built, _index, _row, _type_name
    cdef dict _callees
    cdef Py_ssize_t _next_sweep

    cdef dict callees(self)

@cython.locals(known=dict, called=CalledModule)
cpdef CalledModule note_call(module, CalledModule caller)

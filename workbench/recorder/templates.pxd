cimport cython

from workbench.torchapi.tensors cimport Layout

@cython.final
cdef class Result:
    cdef public Layout layout
    cdef public object offset, version, nbytes, node_type
    cdef public tuple inputs
    cdef public Py_ssize_t viewed, node, slot
    cdef public bint is_foreseen, is_its_input, is_written, may_differ

@cython.final
cdef class Template:
    cdef readonly object op, result_type
    cdef readonly list nodes, results
    cdef readonly Py_ssize_t count, padding
    cdef public Py_ssize_t written
    cdef public bint is_a_counter

    cpdef tuple tensors_in(self, result)

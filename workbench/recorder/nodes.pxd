cimport cython

from workbench.common cimport cpython

ctypedef unsigned long long sequence_number

@cython.final
cdef class NodeWriter:
    cdef object _probes, _log, _custom_nodes
    cdef public object deriving
    cdef readonly bint is_for_a_worker
    cdef readonly object repeats, _row_of_parameter
    cdef readonly dict _custom_ops
    cdef readonly set differentiated_twice, moved

    @cython.locals(pending=list)
    cpdef write(self, root, op=*, sequence_number first=*, sequence_number last=*, operands=*)

    @cython.locals(
        metadata=dict, theirs=dict, links=list, parents=list, number=sequence_number,
        needs_hooks=bint, is_leaf=bint, is_close=bint, is_fresh=bint, is_made=bint,
        is_custom=bint, depth=Py_ssize_t,
    )
    cdef _add(self, node, op, sequence_number first, sequence_number last, operands)

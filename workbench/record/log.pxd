cimport cython

cdef Py_ssize_t _MOST_OUT_OF_ORDER

@cython.no_gc
cdef class Unwritten:
    cdef readonly long long id

    cpdef op(self)
    cpdef nodes(self)
    cdef bint has_a_live_result(self) except -1

cdef class Log:
    cdef dict __dict__
    cdef object __weakref__
    cdef public object ops, nodes, runs

@cython.locals(ops=list, unwritten=Unwritten)
cdef list _with_live_results(list entries)

@cython.locals(rows=list, older=Py_ssize_t)
cdef list _since(table, long long moment, bint are_runs=*)

@cython.locals(unwritten=Unwritten)
cdef long long _id_of(row) except -1

cdef class Probes:
    cdef dict __dict__
    cdef object __weakref__
    cdef public bint is_close, reads_each_call
    cdef public list running
    cdef readonly tuple on_constant_used

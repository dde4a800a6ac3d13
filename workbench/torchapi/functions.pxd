cimport cython

@cython.final
cdef class TorchCallee:
    cdef readonly object name, function, forward
    cdef public bint is_query, is_attribute, starts_backward, takes_data, is_in_place, may_draw
    cdef public bint escapes_autograd, tests_finiteness, may_assert
    cdef public bint may_write, may_repeat, is_repeatable, is_a_constructor

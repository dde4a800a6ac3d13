cimport cython

from workbench.common cimport cpython

cdef size_t _MOST_OF_A_SHAPE
cdef dict _layouts
cdef object SHAPE, DTYPE, VERSION, BASE, IS_CPU, IS_LEAF, REQUIRES_GRAD
cdef object strides_of, storage_offset_of, storage_of, nbytes_of
cdef object Tensor, Parameter, TensorState, _storage_id

@cython.final
cdef class Layout:
    cdef object size, shape, strides, dtype, dtype_name, itemsize, device
    cdef bint requires_grad
    cdef Layout other

@cython.locals(first=Layout, layout=Layout, count=size_t, requires_grad=bint)
cpdef Layout layout_of(tensor)

@cython.locals(own=Layout)
cdef bint has_layout(tensor, Layout layout) except -1

cdef state_of(Layout layout, offset, version, nbytes, identity, reference)

cdef reference_to(storage)

cpdef read_state(tensor)

cpdef storage_key(tensor)

cpdef bint is_plain_leaf(tensor) except -1

@cython.locals(layout=Layout)
cdef _read_gradient(gradient)

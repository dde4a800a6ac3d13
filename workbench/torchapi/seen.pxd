cimport cython

from workbench.common cimport cpython
from workbench.torchapi cimport tensors
from workbench.torchapi.tensors cimport Layout

@cython.final
@cython.no_gc
cdef class SeenTensor:
    cdef Layout layout
    cdef object reference, offset, version, nbytes, _state, leaf, weak_leaf
    cdef size_t identity
    cdef long long node_id, slot, depth, era
    cdef bint needs_hooks

    cdef int place(self, tensor, Layout layout, offset, version, nbytes) except -1
    cdef int read(self, tensor, Layout layout) except -1
    cdef link_to(self, row, slot)
    cdef bint has_its_storage(self, tensor) except -1
    cdef bint has_its_version(self, tensor) except -1
    cdef bint is_still(self, tensor) except -1
    cdef state(self)

cimport cython

from workbench.common cimport cpython
from workbench.torchapi cimport tensors

@cython.locals(found=list)
cdef list _tensors_among(groups)

@cython.locals(parameters=list, facts=list)
cdef tuple _with_facts(list listed, bint skips_lazy)

cdef bint _is_unchanged(grad, known) except -1

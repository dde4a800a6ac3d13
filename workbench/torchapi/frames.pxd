cimport cython

from workbench.common cimport cpython

cdef dict _codes

cpdef code_of(code)

@cython.locals(unknown=list, codes=list, is_free=list, may_cache=bint, in_backward=bint)
cpdef frame_of(python_frame, thread_root, on_function_method, on_model_call)

cdef _called_by(caller, offset, code, bint in_backward)

cpdef past_dispatcher(frame)

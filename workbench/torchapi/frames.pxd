cimport cython

from workbench.common cimport cpython
from workbench.torchapi cimport module_calls
from workbench.torchapi.module_calls cimport CalledModule

cdef dict _codes
cdef object _MODULE_CALL, _LAUNCHER

cpdef code_of(code)

@cython.locals(unknown=list, may_cache=bint, in_backward=bint, called=CalledModule)
cpdef frame_of(python_frame, thread_root, on_function_method, on_model_call)

cdef _called_by(caller, offset, code, bint in_backward)

cpdef past_dispatcher(frame)

cimport cython

from workbench.common cimport cpython
from workbench.torchapi cimport module_calls
from workbench.torchapi.module_calls cimport CalledModule

cdef dict _codes, _traced_addresses
cdef object _MODULE_CALL, _LAUNCHER, F_TRACE, _F_BACK, gettrace

cdef class CodeFlags:
    cdef public object purpose
    cdef public bint is_resumable, is_engine, in_torch, in_scaler, in_checkpoint
    cdef public set offsets_seen

@cython.final
@cython.no_gc
cdef class LiveFrame:
    cdef readonly CodeFlags code
    cdef public LiveFrame caller
    cdef public CalledModule called_module
    cdef readonly object optimizer, closure, region
    cdef public object thread
    cdef public int caller_offset
    cdef readonly bint in_function, in_backward

cpdef code_of(code)

@cython.locals(
    unknown=list, is_untraced=bint, in_backward=bint, is_free=bint, offset=int,
    called=CalledModule, code=CodeFlags, frame=LiveFrame, caller=LiveFrame,
)
cpdef LiveFrame frame_of(python_frame, thread_root, on_function_method, on_model_call)

@cython.locals(frame=LiveFrame)
cpdef LiveFrame called_by(LiveFrame caller, int offset, CodeFlags code)

cpdef past_dispatcher(frame)

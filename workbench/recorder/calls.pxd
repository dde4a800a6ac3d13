cimport cython

from workbench.common cimport cpython
from workbench.recorder.probe cimport Probes
from workbench.recorder.repeats cimport Repeat, Repeats
from workbench.recorder.templates cimport Template
from workbench.torchapi cimport frames
from workbench.torchapi.frames cimport LiveFrame
from workbench.torchapi.functions cimport TorchCallee

cdef dict CALLEES, _NO_KEYWORDS
cdef object Tensor, Parameter, FunctionType, CALL_THROUGH, _CALLER_DEPTH, _getframe
cdef object tick, next_sequence_nr, function_mode_count, is_grad_enabled
cdef object _ONLY_PLAIN

@cython.final
cdef class CallWriter:
    cdef public bint is_on
    cdef Probes _probes
    cdef object _log, _write_node, _passes, _errors, _on_method, _grad_mode
    cdef object _on_model_call, _moved
    cdef dict _on
    cdef Repeats _repeats
    cdef unsigned long long _next_node
    cdef bint _is_main_thread

    @cython.locals(
        kwargs=dict, callee=TorchCallee, repeat=Repeat, begun=tuple,
        first_node=cython.ulonglong, has_a_subclass=bint, is_plain=bint,
        is_observed=bint, is_repeat=bint, is_unlogged=bint, starts_backward=bint,
    )
    cpdef run(self, mode, func, types, tuple args, dict given)

    @cython.locals(probes=Probes)
    cdef bint _may_repeat(self) except -1

    @cython.locals(repeat=Repeat)
    cdef tuple _before(self, TorchCallee callee, caller, tuple args, dict given, bint is_plain)

    cdef _before_checked_call(self, op_id, TorchCallee callee, tuple args, dict given)

    @cython.locals(repeat=Repeat, kwargs=dict)
    cdef _after(
        self, tuple begun, TorchCallee callee, unsigned long long first_node, tuple args,
        dict given, result, bint is_plain
    )

    @cython.locals(repeat=Repeat, template=Template, frame=LiveFrame, grad_enabled=bint)
    cdef Repeat _begin_repeat(self, TorchCallee callee, caller, tuple args, dict kwargs)

    @cython.locals(end=cython.ulonglong, is_alike=bint)
    cdef bint _end_repeat(
        self, Repeat repeat, TorchCallee callee, unsigned long long first_node, tuple args,
        dict kwargs, result
    ) except -1

    cdef _learn(self, op, Repeat repeat, tuple args, result, list results)

    cpdef LiveFrame frame_of(self, caller)

    @cython.locals(on=dict, is_in_step=bint, seen=set, frame=LiveFrame)
    cdef tuple _begin(self, TorchCallee callee, caller, tuple args, dict kwargs)

    @cython.locals(shown=tuple, keywords=dict, encoded=list, named=dict)
    cdef _op_of(self, TorchCallee callee, frame, caller, tuple args, dict kwargs)

    cdef _reader_without_grad(self, TorchCallee callee)

    @cython.locals(frame=LiveFrame)
    cdef _before_attribute(self, name, caller, tuple args)

    @cython.locals(on=dict, grad_enabled=bint, results=list, encoded=tuple)
    cdef list _finish(
        self, op, TorchCallee callee, first_node, tuple args, dict kwargs, result, targets
    )

    cdef _write_unclaimed(self, op, tuple args)

    @cython.locals(can_repeat=bint)
    cdef _tell_what_a_replay_needs(self, op)

cdef bint _is_a_functions_result(TorchCallee callee, tuple args) except -1
cdef bint _is_empty_list(tuple args) except -1
cdef list _new_and_differentiable(list results, tuple args)
cdef list _changed(values, encoded)

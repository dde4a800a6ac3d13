cimport cython

from workbench.common cimport cpython
from workbench.record.log cimport Log, Unwritten
from workbench.recorder.probe cimport Probes
from workbench.recorder.templates cimport Result, Template
from workbench.torchapi cimport tensors
from workbench.torchapi.seen cimport SeenTensor
from workbench.torchapi.tensors cimport Layout

cdef Py_ssize_t NO_INDEX, _DEEPEST, _MOST_BRANCHES, _MOST_TENSORS, _LONGEST_LIST, _DEEPEST_LIST
cdef Py_ssize_t _MOST_FLOATS
cdef size_t _SLOTS
cdef frozenset _SETTINGS
cdef object Tensor, Parameter, Size, tick, _append

@cython.final
cdef class Branch:
    cdef dict others
    cdef object last_key
    cdef Branch last
    cdef Template template
    cdef long long visits

@cython.no_gc
cdef class Repeat(Unwritten):
    cdef readonly unsigned long long first_number
    cdef long offset
    cdef object frame, _op, _nodes
    cdef long long node_id
    cdef tuple inputs, others, later_ids
    cdef SeenTensor output
    cdef Branch branch
    cdef Template template

    @cython.locals(seen=SeenTensor, template=Template)
    cpdef op(self)

    @cython.locals(seen=SeenTensor, inputs=tuple, rows=list, links=list, index=Py_ssize_t)
    cpdef nodes(self)

    @cython.locals(seen=SeenTensor)
    cdef bint has_a_live_result(self) except -1

@cython.final
cdef class Repeats:
    cdef Probes _probes
    cdef Log _log
    cdef object _unseen
    cdef dict _parameters
    cdef list _young, _roots, _seen
    cdef Py_ssize_t _room, _branches
    cdef long long era

    cdef pass_ended(self)

    @cython.locals(inputs=list, branch=Branch, repeat=Repeat, seen=SeenTensor)
    cdef Repeat begin(self, callee, bint grad_enabled, autocast, tuple args, dict kwargs)

    @cython.locals(following=Branch)
    cdef Branch _next(self, Branch branch, key)

    @cython.locals(seen=SeenTensor, address=size_t, index=Py_ssize_t, is_negative_zero=bint, is_crowded=bint)
    cdef Branch _follow(self, Branch branch, tuple values, list inputs, bint has_edges, int depth)

    @cython.locals(seen=SeenTensor, layout=Layout, is_known=bint)
    cdef SeenTensor _look_at(self, tensor, size_t address, bint needs_edge)

    @cython.locals(seen=SeenTensor, known=SeenTensor)
    cdef SeenTensor _parameter(self, tensor)

    @cython.locals(seen=SeenTensor)
    cpdef row_of_parameter(self, tensor)

    @cython.locals(seen=SeenTensor)
    cpdef read_state(self, tensor)

    @cython.locals(template=Template, inputs=tuple, log=Log)
    cdef bint finish(
        self, Repeat repeat, result, unsigned long long first_number, long long count
    ) except -1

    @cython.locals(template=Template, seen=SeenTensor, index=Py_ssize_t)
    cdef _link(self, Repeat repeat, unsigned long long first_number)

    @cython.locals(given=SeenTensor, place=Py_ssize_t, depth=cython.longlong, needs_hooks=bint)
    cdef _give_edge(self, SeenTensor seen, Result like, Repeat repeat)

    cdef _keep(self, SeenTensor seen)

    @cython.locals(index=Py_ssize_t)
    cdef bint is_unwritten(self, Repeat repeat, tuple args, dict kwargs) except -1

    @cython.locals(branch=Branch, seen=SeenTensor, edges=list)
    cdef learn(self, Repeat repeat, op, result, first_number, count)

    cdef note_edges(self, op, tuple args, list results)

    @cython.locals(seen=SeenTensor)
    cdef _note_edge(self, tensor, node, slot)

cdef tuple _ticks(Py_ssize_t count)

@cython.locals(seen=SeenTensor, is_as_expected=bint)
cdef Py_ssize_t _count_unwritten(values, Repeat repeat, Py_ssize_t index) except -2

@cython.locals(likes=list, outputs=list)
cdef bint _read_results(Repeat repeat, tuple results) except -1

@cython.locals(layout=Layout, seen=SeenTensor, viewed=SeenTensor)
cdef SeenTensor _result_like(Result like, tensor, tuple inputs)

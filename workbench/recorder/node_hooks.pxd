cimport cython

from workbench.recorder.nodes cimport NodeWriter
from workbench.recorder.probe cimport Probes

@cython.final
cdef class HookedPass:
    cdef object _backward
    cdef NodeWriter _nodes
    cdef Probes _probes
    cdef list _handles
    cdef set _functions_seen
    cdef readonly dict running
    cdef readonly list graphless

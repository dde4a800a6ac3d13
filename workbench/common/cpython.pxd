from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_FromVoidPtr
from cpython.weakref cimport PyWeakref_NewRef

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void *container)

cdef inline object identity(object value):
    return PyLong_FromVoidPtr(<void *> value)

cdef inline size_t address(object value) noexcept:
    return <size_t> <void *> value

cdef inline object weak_reference(object value):
    return PyWeakref_NewRef(value, None)

cdef inline void untrack(object container) noexcept:
    PyObject_GC_UnTrack(<void *> container)

cdef inline bytes every_nth_byte(size_t address, Py_ssize_t step, Py_ssize_t count):
    cdef bytes picked = PyBytes_FromStringAndSize(NULL, count)
    cdef char *into = PyBytes_AS_STRING(picked)
    cdef Py_ssize_t index
    for index in range(count):
        into[index] = (<char *> address)[index * step]
    return picked

from cpython.buffer cimport PyBUF_READ
from cpython.long cimport PyLong_FromVoidPtr
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.object cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyTypeObject:
        object (*tp_descr_get)(object descriptor, object value, PyObject *owner)
    PyTypeObject *Py_TYPE(object value)
    bint PyType_IS_GC(PyTypeObject *kind)
    void PyObject_GC_UnTrack(void *container)
    int PyFrame_GetLasti(PyFrameObject *frame)
    object PyFrame_GetGlobals(PyFrameObject *frame)
    object frame_code "(PyObject *) PyFrame_GetCode"(PyFrameObject *frame)
    object PyFunction_New(object code, object namespace)

cdef inline object identity(object value):
    return PyLong_FromVoidPtr(<void *> value)

cdef inline size_t address(object value) noexcept:
    return <size_t> <void *> value

cdef inline object weak_reference(object value):
    return PyWeakref_NewRef(value, None)

cdef inline void untrack(object container) noexcept:
    if PyType_IS_GC(Py_TYPE(container)):  # A class that is declared `no_gc` is never tracked.
        PyObject_GC_UnTrack(<void *> container)

cdef inline int offset_of(object frame) noexcept:
    return PyFrame_GetLasti(<PyFrameObject *> frame)

cdef inline object code_run_by(object frame):
    return frame_code(<PyFrameObject *> frame)

cdef inline object getter(object owner, object name):
    return getattr(owner, name)

cdef inline object get(object descriptor, object value):
    return Py_TYPE(descriptor).tp_descr_get(descriptor, value, NULL)

cdef inline object function_in(object frame, object code):
    return PyFunction_New(code, PyFrame_GetGlobals(<PyFrameObject *> frame))

cdef inline object memory_at(size_t address, Py_ssize_t nbytes):
    return PyMemoryView_FromMemory(<char *> address, nbytes, PyBUF_READ)

cdef enum:
    MOST_SCANNED = 262144
    MOST_SQUARED = 2147483647

cdef inline bint has_a_huge_float(size_t address, size_t size, size_t count) noexcept:
    # Adding one to seven set bits carries into the eighth, so a word tests several floats at once.
    cdef uint64_t ones = 0, carried = 0
    cdef uint64_t words[8]
    cdef size_t index, end = address + size * count
    for index in range(8 // size):
        ones |= <uint64_t> 1 << (8 * (index * size + size - 1))
    cdef uint64_t sevens = ones * 0x7F
    while address + sizeof(words) <= end:
        memcpy(words, <void *> address, sizeof(words))
        for index in range(8):
            carried |= (words[index] & sevens) + ones
        address += sizeof(words)
    while address < end:
        if (<unsigned char *> address)[size - 1] & 0x7F == 0x7F:
            return True
        address += size
    return carried & (ones * 0x80) != 0

cdef inline double sum_of_squares(size_t address, size_t count) noexcept:
    # Memory is read a third faster in four places at once than in one.
    cdef size_t part = count // 1024 * 256, block, start, index
    cdef const float *a = <const float *> address
    cdef const float *b = a + part
    cdef const float *c = b + part
    cdef const float *d = c + part
    cdef float sums[16]
    cdef double total = 0
    for block in range(part // 256):
        memset(sums, 0, sizeof(sums))
        for start in range(16):
            for index in range(16):
                sums[index] += (a[index] * a[index] + b[index] * b[index]) + (
                    c[index] * c[index] + d[index] * d[index]
                )
            a, b, c, d = a + 16, b + 16, c + 16, d + 16
        for index in range(16):  # A float would lose the small terms of a long sum.
            total += sums[index]
    for index in range(count - 4 * part):
        total += d[index] * d[index]
    return total

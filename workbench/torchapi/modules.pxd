cimport cython

from workbench.common cimport cpython

@cython.locals(parameters=list, modes=list, names=list, pending=list, seen=set)
cpdef tuple walk_parameters(root)

from workbench.common cimport cpython

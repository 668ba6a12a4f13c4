"""The compiled core. Each part has a plain twin beside it, which says what it does."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.complex cimport PyComplex_FromDoubles
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_AsTuple, PyList_New
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport INT64_MIN, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

import threading
from collections import OrderedDict

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API

import hal._native.terms as terms

cdef extern from "Python.h":
    int PY_LITTLE_ENDIAN
    void PyObject_GC_Track(void*)
    void PyObject_GC_UnTrack(void*)
    PyObject** PySequence_Fast_ITEMS(object)
    unsigned long PyThread_get_thread_ident()
    void* PyMem_Calloc(size_t, size_t)
    str PyUnicode_New(Py_ssize_t, Py_UCS4)
    void* PyUnicode_DATA(object)
    bint PyUnicode_IS_ASCII(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)
    bytes PyUnicode_AsEncodedString(object, const char*, const char*)
    str PyUnicode_DecodeUTF8(const char*, Py_ssize_t, const char*)

cdef extern from * nogil:
    # From setup.py: each source file's path and CRC-32, as they were when this was built.
    const char* HAL_SOURCES
    bint FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"
    int __builtin_clzll(uint64_t)
    bint __builtin_mul_overflow(Py_ssize_t, Py_ssize_t, Py_ssize_t*)

if not PY_LITTLE_ENDIAN or sizeof(Py_ssize_t) != 8:
    raise ImportError("it was written for 64-bit little-endian machines")

SOURCES = HAL_SOURCES.decode()

cdef str ARRAY = terms.ARRAY, VALUE = terms.VALUE, TORCH = terms.TORCH
cdef str DICT = terms.DICT, LIST = terms.LIST, TUPLE = terms.TUPLE
cdef str KEYS = terms.KEYS, VALUES = terms.VALUES
cdef object DeviceArray = terms.DeviceArray
cdef object RefusedError = terms.RefusedError, MalformedError = terms.MalformedError
cdef int MAX_DEPTH = terms.MAX_DEPTH
cdef Py_ssize_t MAX_ITEMS = terms.MAX_ITEMS, MAX_METADATA_BYTES = terms.MAX_METADATA_BYTES
cdef Py_ssize_t ALIGNMENT = terms.ALIGNMENT, ENVELOPE_BYTES = terms.ENVELOPE_BYTES
cdef Py_ssize_t BLOB_BYTES = terms.BLOB_BYTES, LEASE_BYTES = terms.LEASE_BYTES

include "numpy_abi.pxi"
include "arrays.pxi"
include "walking.pxi"
include "values.pxi"
include "packing.pxi"
include "unpacking.pxi"
include "envelopes.pxi"
include "signals.pxi"
include "words.pxi"
include "locks.pxi"

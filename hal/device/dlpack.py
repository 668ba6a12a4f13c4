"""Sharing a tensor's memory with another library."""

import ctypes
from typing import Any

import numpy as np

from hal.device.context import Context, Span
from hal.device.staging import read_in_place, with_turn
from hal.device.timeline import Timeline
from hal.tree.arrays import Array
from hal.tree.dtypes import is_extension

CPU = (1, 0)

#: DLPack 1.1's codes for the types that NumPy does not export.
_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_POINTER = ctypes.sizeof(ctypes.c_void_p)
#: Where `dtype.code` lies in a DLTensor, and where that lies in a DLManagedTensorVersioned.
_CODE_AT, _TENSOR_AT = _POINTER + 12, 16 + 2 * _POINTER


class _Export:
    """The base of an exported array. While it lives, so does its block, even past `close`."""

    def __init__(self, context: Context, span: Span) -> None:
        block, start, stop = span
        assert block.view is not None
        self._context, self._block, self._range = context, block, (start, stop)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (stop - start,),
            "data": (block.view.ctypes.data + block.offset + start, False),
        }
        if block.exports is None:
            block.exports = []
        block.exports.append(self._range)
        context.exports[id(self)] = block

    def __del__(self) -> None:
        context = self._context
        assert self._block.exports
        self._block.exports.remove(self._range)
        context.exports.pop(id(self), None)
        if context.closed:
            context.tidy()


def share(context: Context, timeline: Timeline, span: Span) -> Array:
    """Return the bytes of a mapped span, once all work that is queued on it has finished."""
    with context.lock:
        context.check_open()
        export = _Export(context, span)
    # The other library may write, so readers are waited for as well as writers.
    with_turn(context, timeline, span, True, lambda users: None)
    read_in_place(context, timeline, span, lambda view, offset: None)
    return np.asarray(export)


def capsule_of(array: Array, max_version: tuple[int, int] | None) -> Any:
    dtype = array.dtype
    if not is_extension(dtype):
        return array.__dlpack__(max_version=max_version)
    if dtype.name not in _TYPE_CODES:
        raise BufferError(f"DLPack cannot describe the dtype {dtype}. Use .numpy().")
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__(max_version=max_version)
    versioned = max_version is not None and max_version[0] >= 1
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    address = pointer_of(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    code = ctypes.c_uint8.from_address(address + versioned * _TENSOR_AT + _CODE_AT)
    code.value = _TYPE_CODES[dtype.name]
    return capsule

"""DLPack's capsules: making one, and reading one."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from hal.tree.arrays import Array, Shape, c_strides
from hal.tree.dtypes import is_extension

CPU = (1, 0)
#: The device type whose memory `__cuda_array_interface__` describes too.
ARRAY_INTERFACE_TYPE = 2
#: Streams: the one that a consumer means if it names none, and one that may be any.
DEFAULT_STREAM, ANY_STREAM = 1, -1

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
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
_NAMES = {code: name for name, code in _TYPE_CODES.items()} | {6: "bool"}
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _python_api(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _python_api("PyCapsule_IsValid", ctypes.c_int)
_pointer_of = _python_api("PyCapsule_GetPointer", ctypes.c_void_p)


class Described(NamedTuple):
    """An array in memory. Its strides are in bytes, and None for C order."""

    address: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape | None
    is_read_only: bool = False


def capsule_of(array: Array, max_version: tuple[int, int] | None) -> Any:
    dtype = array.dtype
    if not is_extension(dtype):
        return array.__dlpack__(max_version=max_version)
    if dtype.name not in _TYPE_CODES:
        raise BufferError(f"DLPack cannot describe the dtype {dtype}. Use .numpy().")
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__(max_version=max_version)
    contents_of(capsule)[0].code = _TYPE_CODES[dtype.name]
    return capsule


def capsule_for(
    array: Described, device: tuple[int, int], keeper: object, max_version: tuple[int, int] | None
) -> Any:
    """Return a capsule that keeps `keeper` alive.

    NumPy makes it, and its deleter, from a stand-in. An array over a device's memory would crash
    whatever printed it.
    """
    shape, size = array.shape, array.dtype.itemsize
    stand_in = np.ndarray(shape, array.dtype, _Room(size, keeper), 0, (0,) * len(shape))
    capsule = capsule_of(stand_in, max_version)
    tensor = contents_of(capsule)[0]
    tensor.data, tensor.device[:] = array.address, device
    # An older NumPy gives no strides if there are under two items, which have no order anyway.
    for axis, stride in enumerate(
        array.strides or c_strides(shape, size) if tensor.strides else ()
    ):
        tensor.strides[axis] = stride // size
    return capsule


def mark_copied(capsule: Any) -> Any:
    """Say that its consumer is the memory's only owner. A capsule with no version cannot."""
    return _mark(capsule, _IS_COPIED)


def mark_read_only(capsule: Any) -> Any:
    return _mark(capsule, _READ_ONLY)


def _mark(capsule: Any, flag: int) -> Any:
    if _is_named(capsule, b"dltensor_versioned"):
        _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned")).flags |= flag
    return capsule


class _Room(bytearray):
    def __init__(self, size: int, keeper: object) -> None:
        super().__init__(size)
        self.keeper = keeper


def describe(capsule: Any) -> Described:
    """The capsule is left unused, so dropping it calls its deleter."""
    tensor, flags = contents_of(capsule)
    name = _NAMES.get(tensor.code) or f"{_KINDS.get(tensor.code)}{tensor.bits}"
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
    try:
        dtype = np.dtype(name)
    except TypeError:
        dtype = None
    if dtype is None or (tensor.lanes, tensor.bits) != (1, 8 * dtype.itemsize):
        raise BufferError(f"The array has DLPack's type {tensor.code}, which no tensor can have.")
    rank, strides = tensor.ndim, None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[:rank])
    address = tensor.data + tensor.byte_offset
    return Described(address, dtype, tuple(tensor.shape[:rank]), strides, bool(flags & _READ_ONLY))


def contents_of(capsule: Any) -> tuple[_Tensor, int]:
    """Return its DLTensor and its flags."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer_of(capsule, b"dltensor")), 0
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
        if versioned.version[0] == 1:
            return versioned.tensor, versioned.flags
    raise BufferError("The array's __dlpack__ returned no capsule of DLPack 1 or before.")

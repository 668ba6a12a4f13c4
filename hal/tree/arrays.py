"""Other libraries' arrays as NumPy arrays, and back."""

import contextlib
import sys
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from hal._native.terms import Array as Array
from hal._native.terms import DeviceArray as DeviceArray
from hal.tree.dtypes import is_extension

Shape: TypeAlias = tuple[int, ...]
#: Host copies by their source's address. The source is kept, so that the address is not reused.
Copies: TypeAlias = dict[Hashable, tuple[Array, object]]

#: Subclasses whose attributes say nothing about what the values mean.
_HARMLESS_SUBCLASSES = (np.memmap, np.matrix)
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
_TORCH_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))


def is_torch(item: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def is_jax(item: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(item, jax.Array)


def as_numpy(item: Any, copies: Copies) -> Array | None:
    """View `item` as a plain NumPy array, or return None if it is no array at all.

    An array on another library's device is copied, once: `copies` remembers. Raises TypeError,
    with a reason that follows the leaf's path, if the result would not say all that `item` does.
    """
    if isinstance(item, np.ndarray):
        state = getattr(item, "__dict__", None) or getattr(item, "__slots__", None)
        if state and not isinstance(item, _HARMLESS_SUBCLASSES):
            raise TypeError(
                f"is a {type(item).__name__}, which holds more than its values (a mask or a unit, "
                "say). Pass its parts as plain arrays."
            )
        return np.asarray(item)
    if is_torch(item):
        return from_torch(item, copies)
    if not hasattr(type(item), "__dlpack__"):
        return None
    if id(item) not in copies:
        copies[id(item)] = _from_dlpack(item), item
    return copies[id(item)][0]


def _from_dlpack(item: Any) -> Array:
    with contextlib.suppress(*_REFUSALS):
        return np.from_dlpack(item, device="cpu")
    try:
        return np.from_dlpack(item)  # an older library takes no `device`
    except _REFUSALS as error:
        # NumPy's DLPack lacks bfloat16 and float8, which the owner's own conversion may have, and
        # JAX's gathers an array that is spread over devices. It is trusted for nothing else: the
        # refusal may have had a reason, such as missing values.
        with contextlib.suppress(*_REFUSALS):
            if is_extension((array := np.asarray(item)).dtype) or is_jax(item):
                return array
        raise TypeError(
            f"is a {type(item).__name__} that NumPy cannot read ({error}). Copy it to the host."
        ) from error


def from_torch(tensor: Any, copies: Copies) -> Array:
    try:
        if tensor.is_cpu:
            return _torch_values(tensor)
        place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        key = (place, tensor.is_conj(), tensor.is_neg())
        if key not in copies:
            copies[key] = _torch_values(tensor.detach().cpu()), tensor
        return copies[key][0]
    except _REFUSALS as error:
        if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_quantized:
            raise TypeError(
                "is a sparse, nested or quantized tensor. Pass its parts as dense tensors."
            ) from None
        raise TypeError(f"is a tensor whose values cannot be read: {error}") from error


def _torch_values(tensor: Any) -> Array:
    try:
        values: Array = tensor.numpy(force=True)
    except TypeError:
        import ml_dtypes

        scalar_type = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
        if scalar_type is None or not tensor.is_floating_point():
            raise
        bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        values = tensor.detach().resolve_neg().view(bits).numpy().view(scalar_type)
    return values


def to_torch(array: Array, torch: Any) -> Any:
    """Share a writable array with torch. Raises TypeError if torch lacks the dtype."""
    if (dtype := array.dtype) in _TORCH_DTYPES:
        return torch.from_numpy(array)
    if is_extension(dtype):
        if dtype.name.startswith(("float", "bfloat")) and hasattr(torch, dtype.name):
            bits = torch.from_numpy(array.view(f"i{dtype.itemsize}"))
            return bits.view(getattr(torch, dtype.name))
    elif dtype.newbyteorder() in _TORCH_DTYPES:
        return torch.from_numpy(array.astype(dtype.newbyteorder()))
    raise TypeError(f"has dtype {dtype}, which torch lacks.")


def c_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))

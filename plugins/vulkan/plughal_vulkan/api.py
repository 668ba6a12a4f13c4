"""The `vulkan` package's raw bindings.

Its wrappers are not used: they cost ten times as much, and free nested structs too early.
"""

import weakref
from collections.abc import Callable
from typing import Any

from hal.errors import BackendUnavailableError, DeviceLostError, HalError, OutOfMemoryError

INSTALL = (
    "On Debian or Ubuntu, install libvulkan1 and your GPU's driver (mesa-vulkan-drivers has those "
    "for AMD and Intel, and one that needs no GPU). On Fedora, vulkan-loader and "
    "mesa-vulkan-drivers."
)

try:
    import vulkan
except OSError as error:
    raise BackendUnavailableError(
        f"the Vulkan loader, libvulkan.so.1, is not installed. {INSTALL}"
    ) from error
except ImportError as error:
    raise BackendUnavailableError(
        f"the Python package `vulkan` does not load ({error}). Reinstall it with pip."
    ) from error

vk: Any = vulkan
ffi, lib = vk.ffi, vk.lib
NULL = ffi.NULL

_PREFIX = "VK_STRUCTURE_TYPE_"
_STRUCTURE_TYPES = {
    name.removeprefix(_PREFIX).replace("_", ""): value
    for name, value in vars(vk).items()
    if name.startswith(_PREFIX)
}
_OUT_OF_MEMORY = (
    vk.VK_ERROR_OUT_OF_HOST_MEMORY,
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
    vk.VK_ERROR_TOO_MANY_OBJECTS,
    vk.VK_ERROR_MEMORY_MAP_FAILED,
)
_pointees: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


def struct(name: str, /, **fields: Any) -> Any:
    """Return a pointer to a new struct, with its sType set. It keeps what it points at alive."""
    pointer = ffi.new(f"{name} *", fields)
    if (code := _STRUCTURE_TYPES.get(name[2:].upper())) is not None:
        pointer.sType = code
    _pointees[pointer] = fields
    return pointer


def strings(texts: list[str]) -> Any:
    items = [ffi.new("char[]", text.encode()) for text in texts]
    array = ffi.new("char *[]", items)
    _pointees[array] = items
    return array


def text(chars: Any) -> str:
    data: bytes = ffi.string(chars)
    return data.decode(errors="replace")


def number_of(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))


def result_name(result: int) -> str:
    names = (
        name for name, value in vars(vk).items() if name.startswith("VK_ERROR_") and value == result
    )
    return next(names, f"result {result}")


def check(result: int, action: str) -> None:
    """Raise the error that a VkResult stands for. `action` completes "Vulkan could not ..."."""
    if result >= 0:
        return
    message = f"Vulkan could not {action}: {result_name(result)}."
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(
            f"{message} A kernel may have faulted or run too long. The device's tensors are gone: "
            "close it, and open it again."
        )
    if result in _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{message} Free some tensors and try again.")
    raise HalError(message)


def create(function: Callable[..., int], kind: str, *arguments: Any) -> Any:
    """Call a vkCreate function, whose last two arguments are an allocator and the new handle."""
    handle = ffi.new(f"{kind} *")
    check(function(*arguments, NULL, handle), f"create a {kind}")
    return handle[0]


def listed(function: Callable[..., int | None], kind: str, *arguments: Any) -> Any:
    """Call a function that fills an array, first for its length."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0, f"list {kind}s")
    items = ffi.new(f"{kind}[]", count[0])
    check(function(*arguments, count, items) or 0, f"list {kind}s")
    return items

"""Memory from outside: another process's, by descriptor, and the host's, where it lies."""

import mmap
import os
import stat

from hal.errors import CorruptDataError, DeviceLostError, HalError, OutOfMemoryError
from hal.plugin import Bytes, Descriptor, Export, TokenFormat
from plughal_vulkan.api import check, ffi, struct, vk
from plughal_vulkan.device import Device
from plughal_vulkan.memory import COMPUTING, COPYING, OPAQUE_FD, Allocation, can_share
from plughal_vulkan.memory_types import COHERENT, VISIBLE

#: The device's identity, the size of the buffer, the memory type, and whether it is mapped.
_TOKEN = TokenFormat("vulkan", "<32sQI?")
#: A driver may read from a descriptor, and would wait for ever on one of these.
_NEVER_MEMORY = stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFDIR
_HOST = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT


class _Imported(Allocation):
    #: The descriptor that the driver was given, and its file, if that may be ours to close.
    lent: tuple[int, os.stat_result] | None = None

    def destroy(self) -> None:
        super().destroy()
        if self.lent is not None and _is_still(*self.lent):
            os.close(self.lent[0])


def export(memory: Allocation) -> Export:
    device, number = memory.device, ffi.new("int *")
    info = struct("VkMemoryGetFdInfoKHR", memory=memory.handle, handleType=OPAQUE_FD)
    check(device.function("vkGetMemoryFdKHR")(device.handle, info, number), "export memory")
    descriptor = Descriptor(number[0])
    os.set_inheritable(number[0], False)
    mapped = memory.view is not None
    token = _TOKEN.pack(device.adapter.identity, memory.nbytes, memory.type_number, mapped)
    return Export(token, descriptor)


def import_export(device: Device, export: Export) -> Allocation:
    adapter = device.adapter
    identity, nbytes, number, mapped = _TOKEN.unpack(export.token)
    if export.descriptor is None:
        raise CorruptDataError("Vulkan memory arrived without its descriptor.")
    if identity != adapter.identity or not can_share(device):
        raise CorruptDataError(
            f"The memory that arrived is from another GPU or driver than {adapter.name}. "
            "Open the same device in both processes."
        )
    file = os.fstat(export.descriptor.fileno())
    if (
        not 0 < nbytes <= adapter.more.maxMemoryAllocationSize
        or stat.S_IFMT(file.st_mode) in _NEVER_MEMORY
        or (stat.S_ISREG(file.st_mode) and nbytes > file.st_size)
        or number >= len(adapter.memory_types)
        or (mapped and not adapter.memory_types[number].flags & VISIBLE)
    ):
        raise CorruptDataError("The description of the Vulkan memory that arrived is damaged.")
    memory = _Imported(device, nbytes, COMPUTING, OPAQUE_FD)
    with memory.under_construction():
        if not memory.allowed_types >> number & 1:
            raise CorruptDataError(
                "The Vulkan memory that arrived is of a type that no buffer has."
            )
        lent = os.dup(export.descriptor.fileno())
        info = struct("VkImportMemoryFdInfoKHR", handleType=OPAQUE_FD, fd=lent)
        try:
            memory.bind(adapter.memory_types[number], memory.dedicated(info))
        except (DeviceLostError, OutOfMemoryError):
            raise
        except HalError as error:
            raise CorruptDataError(f"The driver refuses the memory that arrived. {error}") from None
        finally:
            # An import takes the descriptor over if it succeeds, but newer lavapipe leaves it open.
            if (adapter.is_software or not memory.handle) and _is_still(lent, file):
                memory.lent = lent, file
        if mapped:
            memory.map(adapter.memory_types[number])
    return memory


def _is_still(descriptor: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file)
    except OSError:
        return False


def register(device: Device, array: Bytes) -> Allocation | None:
    adapter = device.adapter
    if not adapter.host_alignment or mmap.PAGESIZE % adapter.host_alignment:
        return None
    address = ffi.cast("void *", array.ctypes.data)
    found = struct("VkMemoryHostPointerPropertiesEXT")
    if device.function("vkGetMemoryHostPointerPropertiesEXT")(device.handle, _HOST, address, found):
        return None
    nbytes = array.nbytes + -array.nbytes % mmap.PAGESIZE
    info = struct("VkImportMemoryHostPointerInfoEXT", handleType=_HOST, pHostPointer=address)
    try:
        memory = Allocation(device, nbytes, COMPUTING if array.flags.writeable else COPYING, _HOST)
        with memory.under_construction():
            allowed = memory.allowed_types & found.memoryTypeBits if memory.size == nbytes else 0
            types = adapter.memory_types
            for memory_type in (t for t in types if allowed >> t.number & 1 and t.flags & COHERENT):
                memory.bind(memory_type, info)
                return memory
        memory.destroy()
    except DeviceLostError:
        raise
    except HalError:  # many drivers take no read-only pages, or none that belong to a file
        pass
    return None

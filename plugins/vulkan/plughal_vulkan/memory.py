"""Allocations: each is one VkDeviceMemory, wholly covered by one VkBuffer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal.errors import HalError, OutOfMemoryError
from hal.plugin import Kind, Memory
from plughal_vulkan.api import NULL, check, create, ffi, lib, struct, vk
from plughal_vulkan.device import Device
from plughal_vulkan.memory_types import COHERENT, MemoryType, candidates, is_mapped

OPAQUE_FD = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT
COPYING = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
COMPUTING = (
    COPYING
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
)
# The package's own constants lack these two.
_ADDRESS_USAGE = lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
_ADDRESS_FLAG = lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT


class Allocation(Memory):
    """Made in steps: the buffer, then `bind`, then perhaps `map`."""

    def __init__(self, device: Device, nbytes: int, usage: int, handle_type: int = 0) -> None:
        super().__init__(nbytes)
        adapter = device.adapter
        if nbytes > (largest := adapter.more.maxMemoryAllocationSize):
            raise OutOfMemoryError(
                f"{nbytes:,} bytes were asked for, but {adapter.name} allocates at most "
                f"{largest:,} in one piece. Split the tensor."
            )
        if device.allocations >= (most := adapter.limits.maxMemoryAllocationCount):
            raise OutOfMemoryError(
                f"{adapter.name} allows {most:,} allocations. Free some tensors."
            )
        self.device = device
        self.handle = NULL
        self.type_number = -1
        self._is_addressed = usage == COMPUTING and "bufferDeviceAddress" in device.features.enabled
        if self._is_addressed:
            usage |= _ADDRESS_USAGE
        external = struct("VkExternalMemoryBufferCreateInfo", handleTypes=handle_type)
        self.buffer = device.make(
            "Buffer", pNext=external if handle_type else NULL, size=nbytes, usage=usage
        )
        needs = ffi.new("VkMemoryRequirements *")
        lib.vkGetBufferMemoryRequirements(device.handle, self.buffer, needs)
        #: The size of the VkDeviceMemory, and a bit for each type that it may have.
        self.size: int = needs.size
        self.allowed_types: int = needs.memoryTypeBits

    def fits(self, memory_type: MemoryType) -> bool:
        is_allowed = self.allowed_types >> memory_type.number & 1
        return bool(is_allowed and self.size <= memory_type.heap_bytes)

    def bind(self, memory_type: MemoryType, chain: Any) -> None:
        device = self.device
        if self._is_addressed:
            chain = struct("VkMemoryAllocateFlagsInfo", pNext=chain, flags=_ADDRESS_FLAG)
        info = struct(
            "VkMemoryAllocateInfo",
            pNext=chain,
            allocationSize=self.size,
            memoryTypeIndex=memory_type.number,
        )
        self.handle = create(lib.vkAllocateMemory, "VkDeviceMemory", device.handle, info)
        device.allocations += 1
        self.type_number = memory_type.number
        check(lib.vkBindBufferMemory(device.handle, self.buffer, self.handle, 0), "bind memory")
        if self._is_addressed:
            whose = struct("VkBufferDeviceAddressInfo", buffer=self.buffer)
            self.address = lib.vkGetBufferDeviceAddress(device.handle, whose)

    def dedicated(self, chain: Any) -> Any:
        """Some drivers share memory between processes only if it names its one buffer."""
        return struct("VkMemoryDedicatedAllocateInfo", pNext=chain, buffer=self.buffer)

    def map(self, memory_type: MemoryType) -> None:
        address = ffi.new("void **")
        result = lib.vkMapMemory(self.device.handle, self.handle, 0, self.size, 0, address)
        check(result, "map memory")
        self.view = np.frombuffer(ffi.buffer(address[0], self.nbytes), np.uint8)
        self.coherent = bool(memory_type.flags & COHERENT)

    def flush(self, offset: int, nbytes: int) -> None:
        span = self._atoms(offset, nbytes)
        check(lib.vkFlushMappedMemoryRanges(self.device.handle, 1, span), "flush memory")

    def invalidate(self, offset: int, nbytes: int) -> None:
        span = self._atoms(offset, nbytes)
        check(lib.vkInvalidateMappedMemoryRanges(self.device.handle, 1, span), "invalidate memory")

    def _atoms(self, offset: int, nbytes: int) -> Any:
        atom = self.device.adapter.limits.nonCoherentAtomSize
        size = min(nbytes + -nbytes % atom, self.size - offset)
        return struct("VkMappedMemoryRange", memory=self.handle, offset=offset, size=size)

    def destroy(self) -> None:
        self.view = None
        lib.vkDestroyBuffer(self.device.handle, self.buffer, NULL)
        if self.handle != NULL:
            lib.vkFreeMemory(self.device.handle, self.handle, NULL)
            self.device.allocations -= 1

    @contextlib.contextmanager
    def under_construction(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.destroy()
            raise


def can_share(device: Device) -> bool:
    """Can a buffer be exported and imported by descriptor?"""
    if "VK_KHR_external_memory_fd" not in device.features.extensions:
        return False
    question = struct("VkPhysicalDeviceExternalBufferInfo", usage=COMPUTING, handleType=OPAQUE_FD)
    answer = struct("VkExternalBufferProperties")
    lib.vkGetPhysicalDeviceExternalBufferProperties(device.adapter.handle, question, answer)
    both = (
        vk.VK_EXTERNAL_MEMORY_FEATURE_EXPORTABLE_BIT | vk.VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT
    )
    return bool(answer.externalMemoryProperties.externalMemoryFeatures & both == both)


def allocate(device: Device, nbytes: int, kind: Kind, exportable: bool, staged: bool) -> Allocation:
    adapter = device.adapter
    if exportable and not can_share(device):
        raise HalError(f"The driver of {adapter.name} cannot share memory between processes.")
    memory = Allocation(device, nbytes, COMPUTING, OPAQUE_FD if exportable else 0)
    chain = NULL
    if exportable:
        chain = memory.dedicated(struct("VkExportMemoryAllocateInfo", handleTypes=OPAQUE_FD))
    with memory.under_construction():
        for memory_type in filter(memory.fits, candidates(adapter.memory_types, kind)):
            try:
                memory.bind(memory_type, chain)
            except OutOfMemoryError:
                if memory.handle != NULL:
                    raise
                continue
            if is_mapped(memory_type, kind, staged):
                memory.map(memory_type)
            return memory
        raise OutOfMemoryError(
            f"{adapter.name} has no room for {nbytes:,} bytes of {kind} memory. Free some tensors."
        )

"""A command buffer, with the descriptor sets that its launches use."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hal.plugin import Binding, Region
from plughal_vulkan.api import NULL, check, ffi, lib, struct, vk
from plughal_vulkan.device import Device
from plughal_vulkan.kernels import COMPUTE, STORAGE_BUFFER, UNIFORM_BUFFER, Kernel, SetLayout
from plughal_vulkan.memory import Allocation

_STAGES = (
    vk.VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT
    | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
    | vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
)
_HOST_STAGE, _ALL = vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
_EXTERNAL = vk.VK_QUEUE_FAMILY_EXTERNAL
_WRITES = vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_READS = (
    vk.VK_ACCESS_TRANSFER_READ_BIT
    | vk.VK_ACCESS_SHADER_READ_BIT
    | vk.VK_ACCESS_UNIFORM_READ_BIT
    | vk.VK_ACCESS_INDIRECT_COMMAND_READ_BIT
)
_BETWEEN = struct("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_TO_HOST = struct(
    "VkMemoryBarrier",
    srcAccessMask=_WRITES,
    dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT,
)
ONCE = struct("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
OFTEN = struct("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_WHOLE_SIZE = 2**64 - 1
_SETS_PER_POOL, _BUFFERS_PER_POOL = 64, 256

#: Descriptor sets, by the bindings that they hold.
_Sets = defaultdict[SetLayout, dict[tuple[Any, ...], Any]]


class Batch:
    """It can be recorded again once it has run, and then finds most of its sets already written."""

    def __init__(self, device: Device) -> None:
        self._device, self._family = device, device.adapter.families[0][0]
        info = struct(
            "VkCommandBufferAllocateInfo", commandPool=device.command_pool, commandBufferCount=1
        )
        self._handles = ffi.new("VkCommandBuffer *")
        check(lib.vkAllocateCommandBuffers(device.handle, info, self._handles), "start a batch")
        self.handle = self._handles[0]
        self.is_open = False
        #: What the last launch left bound.
        self._kernel: Kernel | None = None
        self._bindings: Sequence[Any] = ()
        self._constants = b""
        self._region = ffi.new("VkBufferCopy *")
        self._used: _Sets = defaultdict(dict)
        self._spare: _Sets = defaultdict(dict)
        self._pools: list[Any] = []
        self._sets_left = self._buffers_left = 0

    def begin(self, usage: Any) -> None:
        if self._used:
            for layout, sets in self._used.items():
                self._spare[layout].update(sets)
            self._used.clear()
        self._kernel = None
        if result := lib.vkBeginCommandBuffer(self.handle, usage):
            check(result, "start a batch")
        self.is_open = True

    def end(self) -> int:
        # A semaphore does not show the host what the device wrote. No validation layer checks this.
        lib.vkCmdPipelineBarrier(
            self.handle, _STAGES, _HOST_STAGE, 0, 1, _TO_HOST, 0, NULL, 0, NULL
        )
        self.is_open = False
        result: int = lib.vkEndCommandBuffer(self.handle)
        return result

    def barrier(self) -> None:
        lib.vkCmdPipelineBarrier(self.handle, _STAGES, _STAGES, 0, 1, _BETWEEN, 0, NULL, 0, NULL)

    def release(self, memory: Allocation, offset: int, nbytes: int) -> None:
        """Without this and `acquire`, what another instance finds in the memory is undefined."""
        self._transfer((_WRITES, 0, self._family, _EXTERNAL, memory.buffer, offset, nbytes))

    def acquire(self, memory: Allocation, offset: int, nbytes: int) -> None:
        self._transfer(
            (0, _READS | _WRITES, _EXTERNAL, self._family, memory.buffer, offset, nbytes)
        )

    def _transfer(self, fields: tuple[Any, ...]) -> None:
        kind = vk.VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER
        barrier = ffi.new("VkBufferMemoryBarrier *", (kind, NULL, *fields))
        # The transfer itself is in no stage, so only these are sure to come before and after it.
        lib.vkCmdPipelineBarrier(self.handle, _ALL, _ALL, 0, 0, NULL, 1, barrier, 0, NULL)

    def copy(self, source: Allocation, target: Allocation, regions: Sequence[Region]) -> None:
        if len(regions) == 1:
            array = self._region
            array[0] = regions[0]
        else:
            array = ffi.new("VkBufferCopy[]", list(regions))
        lib.vkCmdCopyBuffer(self.handle, source.buffer, target.buffer, len(regions), array)

    def fill(self, target: Allocation, offset: int, nbytes: int, word: int) -> None:
        lib.vkCmdFillBuffer(self.handle, target.buffer, offset, nbytes, word)

    def launch(
        self,
        kernel: Kernel,
        size: Any,
        bindings: Sequence[Any],
        scalars: Sequence[Any],
    ) -> None:
        handle = self.handle
        if kernel is not self._kernel:
            self._kernel, self._bindings, self._constants = kernel, (), b""
            lib.vkCmdBindPipeline(handle, _BIND_POINT, kernel.pipeline)
        if bindings != self._bindings and bindings:
            chosen = self._set_for(kernel.set_layout, tuple(bindings))
            self._bindings = bindings
            lib.vkCmdBindDescriptorSets(handle, _BIND_POINT, kernel.layout, 0, 1, chosen, 0, NULL)
        if (constants := kernel.pack(*scalars)) != self._constants:
            self._constants = constants
            lib.vkCmdPushConstants(handle, kernel.layout, COMPUTE, 0, kernel.push_bytes, constants)
        if type(size) is Binding:
            lib.vkCmdDispatchIndirect(handle, size[0].buffer, size[1])  # type: ignore[attr-defined]
            return
        (x, y, z), (width, height, depth) = size, kernel.workgroup
        lib.vkCmdDispatch(handle, -(-x // width), -(-y // height), -(-z // depth))

    def _set_for(self, layout: SetLayout, bindings: tuple[Any, ...]) -> Any:
        used = self._used[layout]
        if (chosen := used.get(bindings)) is not None:
            return chosen
        spare = self._spare[layout]
        if (chosen := spare.pop(bindings, None)) is None:
            chosen = spare.pop(next(iter(spare))) if spare else self._new_set(layout)
            buffers, writes = layout.buffers, layout.writes
            for index, (memory, offset, nbytes, *_) in enumerate(bindings):
                if nbytes or "nullDescriptor" not in self._device.features.enabled:
                    buffers[index] = memory.buffer, offset, min(nbytes or 1, layout.ranges[index])
                else:
                    buffers[index] = NULL, 0, _WHOLE_SIZE
                writes[index].dstSet = chosen[0]
            lib.vkUpdateDescriptorSets(self._device.handle, layout.count, writes, 0, NULL)
        used[bindings] = chosen
        return chosen

    def _new_set(self, layout: SetLayout) -> Any:
        device = self._device
        if not self._sets_left or self._buffers_left < layout.count:
            buffers = max(_BUFFERS_PER_POOL, layout.count)
            sizes = ffi.new(
                "VkDescriptorPoolSize[]", [(STORAGE_BUFFER, buffers), (UNIFORM_BUFFER, buffers)]
            )
            self._pools.append(
                device.make(
                    "DescriptorPool", maxSets=_SETS_PER_POOL, poolSizeCount=2, pPoolSizes=sizes
                )
            )
            self._sets_left, self._buffers_left = _SETS_PER_POOL, buffers
        self._sets_left -= 1
        self._buffers_left -= layout.count
        info = struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._pools[-1],
            descriptorSetCount=1,
            pSetLayouts=ffi.new("VkDescriptorSetLayout *", layout.handle),
        )
        chosen = ffi.new("VkDescriptorSet *")
        check(lib.vkAllocateDescriptorSets(device.handle, info, chosen), "bind a launch's tensors")
        return chosen

    def destroy(self) -> None:
        device = self._device
        lib.vkFreeCommandBuffers(device.handle, device.command_pool, 1, self._handles)
        for pool in self._pools:
            lib.vkDestroyDescriptorPool(device.handle, pool, NULL)

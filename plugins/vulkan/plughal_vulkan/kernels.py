"""Compute pipelines, checked against the device's limits."""

import math
from typing import Any

from hal.plugin import Interface, Program
from plughal_vulkan.api import NULL, create, ffi, lib, struct, vk
from plughal_vulkan.device import Device

STORAGE_BUFFER = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_NEWEST_SPIRV = (1, 5)


class SetLayout:
    """A descriptor set layout, which the kernels that have the same bindings share."""

    def __init__(self, device: Device, numbers: tuple[int, ...]) -> None:
        self.count = len(numbers)
        self.handle = device.keep(
            "DescriptorSetLayout",
            bindingCount=self.count,
            pBindings=ffi.new(
                "VkDescriptorSetLayoutBinding[]",
                [(number, STORAGE_BUFFER, 1, COMPUTE) for number in numbers],
            ),
        )
        #: Ready for vkUpdateDescriptorSets, but for the set and the buffers.
        self.buffers = ffi.new("VkDescriptorBufferInfo[]", self.count)
        self.writes = ffi.new("VkWriteDescriptorSet[]", self.count)
        for index, (number, write) in enumerate(zip(numbers, self.writes)):
            write.sType = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
            write.dstBinding, write.descriptorCount = number, 1
            write.descriptorType, write.pBufferInfo = STORAGE_BUFFER, self.buffers + index


class Kernel:
    def __init__(
        self, device: Device, program: Program, layouts: dict[tuple[int, ...], SetLayout]
    ) -> None:
        interface = program.interface
        assert interface is not None
        _check_limits(device, interface)
        self._device = device
        self.workgroup = interface.workgroup
        self.pack = interface.scalars.pack
        self.push_bytes = interface.scalars.size
        numbers = tuple(buffer.binding for buffer in interface.buffers)
        if numbers not in layouts:
            layouts.setdefault(numbers, SetLayout(device, numbers))  # unless another thread has
        self.set_layout = layouts[numbers]
        self.layout = self.pipeline = module = NULL
        try:
            self.layout = device.make(
                "PipelineLayout",
                setLayoutCount=1,
                pSetLayouts=ffi.new("VkDescriptorSetLayout *", self.set_layout.handle),
                pushConstantRangeCount=int(self.push_bytes > 0),
                pPushConstantRanges=ffi.new("VkPushConstantRange *", (COMPUTE, 0, self.push_bytes)),
            )
            words = ffi.new("uint32_t[]", len(program.code) // 4)
            ffi.memmove(words, program.code, len(program.code))
            module = device.make("ShaderModule", codeSize=len(program.code), pCode=words)
            self.pipeline = self._compile(module, interface.entry)
        except BaseException:
            self.destroy()
            raise
        finally:
            lib.vkDestroyShaderModule(device.handle, module, NULL)

    def _compile(self, module: Any, entry: str) -> Any:
        name = ffi.new("char[]", entry.encode())
        stage = struct("VkPipelineShaderStageCreateInfo", stage=COMPUTE, module=module, pName=name)
        info = struct("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        return create(
            lib.vkCreateComputePipelines, "VkPipeline", self._device.handle, NULL, 1, info
        )

    def destroy(self) -> None:
        lib.vkDestroyPipeline(self._device.handle, self.pipeline, NULL)
        lib.vkDestroyPipelineLayout(self._device.handle, self.layout, NULL)


def _check_limits(device: Device, interface: Interface) -> None:
    name, limits = device.adapter.name, device.adapter.limits
    if interface.version > _NEWEST_SPIRV:
        raise ValueError(
            f"The kernel is SPIR-V {interface.version[0]}.{interface.version[1]}, and Vulkan 1.2 "
            "takes up to 1.5. Compile it with --target-env vulkan1.2."
        )
    if lacking := device.features.lacking(interface.capabilities, interface.extensions):
        raise ValueError(
            f"The kernel needs {', '.join(lacking)}, which this backend does not offer on {name}. "
            "Write it without."
        )
    most_buffers = min(
        limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
    )
    last_binding = max((buffer.binding for buffer in interface.buffers), default=0)
    axes = zip(interface.workgroup, limits.maxComputeWorkGroupSize, "xyz")
    for needed, allowed, what in (
        *((size, most, f"invocations along {axis} in a workgroup") for size, most, axis in axes),
        (
            math.prod(interface.workgroup),
            limits.maxComputeWorkGroupInvocations,
            "invocations in a workgroup",
        ),
        (interface.shared_bytes, limits.maxComputeSharedMemorySize, "bytes of shared memory"),
        (interface.scalars.size, limits.maxPushConstantsSize, "bytes of push constants"),
        (len(interface.buffers), most_buffers, "buffers"),
        # A driver sets room aside for every binding up to the last.
        (last_binding + 1, device.adapter.more.maxPerSetDescriptors, "binding numbers"),
    ):
        if needed > allowed:
            raise ValueError(
                f"The kernel has {needed:,} {what}, but {name} allows {allowed:,}. Use fewer."
            )

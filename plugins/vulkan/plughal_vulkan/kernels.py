"""Compute pipelines, checked against the device's limits."""

import hashlib
import math
from typing import Any, TypeAlias

from hal.plugin import Interface, KernelCache
from plughal_vulkan.api import NULL, check, create, ffi, lib, struct, vk
from plughal_vulkan.device import Device
from plughal_vulkan.features import COOPERATIVE_MATRIX

STORAGE_BUFFER = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
UNIFORM_BUFFER = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_FULL_SUBGROUPS = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
_NEWEST_SPIRV = (1, 5)
#: A pipeline cache of this size is only a header, as from a driver that keeps a cache of its own.
_CACHE_HEADER_BYTES = 32

#: Each binding's number, and its size if it is a uniform block, or else 0.
_Bindings: TypeAlias = tuple[tuple[int, int], ...]
Layouts: TypeAlias = "dict[_Bindings, SetLayout]"


class SetLayout:
    """A descriptor set layout, which the kernels that have the same bindings share."""

    def __init__(self, device: Device, bindings: _Bindings) -> None:
        self.count = len(bindings)
        #: Only so much of a tensor is bound to a uniform block, whose range is tightly limited.
        self.ranges = [size or 1 << 64 for _, size in bindings]
        typed = [(number, UNIFORM_BUFFER if size else STORAGE_BUFFER) for number, size in bindings]
        self.handle = device.keep(
            "DescriptorSetLayout",
            bindingCount=self.count,
            pBindings=ffi.new(
                "VkDescriptorSetLayoutBinding[]", [(*each, 1, COMPUTE) for each in typed]
            ),
        )
        #: Ready for vkUpdateDescriptorSets, but for the set and the buffers.
        self.buffers = ffi.new("VkDescriptorBufferInfo[]", self.count)
        self.writes = ffi.new("VkWriteDescriptorSet[]", self.count)
        for index, ((number, kind), write) in enumerate(zip(typed, self.writes)):
            write.sType = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
            write.dstBinding, write.descriptorCount = number, 1
            write.descriptorType, write.pBufferInfo = kind, self.buffers + index


class Kernel:
    def __init__(
        self,
        device: Device,
        code: bytes,
        interface: Interface,
        layouts: Layouts,
        constants: tuple[int, ...] = (),
    ) -> None:
        """`constants` are words, by id, for the backend's own shader. Users' are in their code."""
        _check_limits(device, interface)
        self._device = device
        self.workgroup = interface.workgroup
        self.pack = interface.scalars.pack
        self.push_bytes = interface.scalars.size
        bindings = tuple(
            (each.binding, each.is_uniform * (each.min_bytes + -each.min_bytes % 16))
            for each in interface.buffers
        )
        if bindings not in layouts:
            layouts.setdefault(bindings, SetLayout(device, bindings))  # unless another thread has
        self.set_layout = layouts[bindings]
        self.layout = self.pipeline = module = cache = NULL
        try:
            self.layout = device.make(
                "PipelineLayout",
                setLayoutCount=1,
                pSetLayouts=ffi.new("VkDescriptorSetLayout *", self.set_layout.handle),
                pushConstantRangeCount=int(self.push_bytes > 0),
                pPushConstantRanges=ffi.new("VkPushConstantRange *", (COMPUTE, 0, self.push_bytes)),
            )
            words = ffi.new("uint32_t[]", len(code) // 4)
            ffi.memmove(words, code, len(code))
            module = device.make("ShaderModule", codeSize=len(code), pCode=words)
            key = device.adapter.compiler, hashlib.sha256(code).digest(), interface.entry, constants
            kept = (disk := KernelCache("vulkan")).recall(key) or b""
            cache = device.make(
                "PipelineCache", initialDataSize=len(kept), pInitialData=ffi.from_buffer(kept)
            )
            self.pipeline = self._compile(module, interface, constants, cache)
            if not kept and len(made := self._contents(cache)) > _CACHE_HEADER_BYTES:
                disk.keep(key, made)
        except BaseException:
            self.destroy()
            raise
        finally:
            lib.vkDestroyPipelineCache(device.handle, cache, NULL)
            lib.vkDestroyShaderModule(device.handle, module, NULL)

    def _compile(
        self, module: Any, interface: Interface, constants: tuple[int, ...], cache: Any
    ) -> Any:
        name, count = ffi.new("char[]", interface.entry.encode()), len(constants)
        given = struct(
            "VkSpecializationInfo",
            mapEntryCount=count,
            pMapEntries=ffi.new(
                "VkSpecializationMapEntry[]", [(n, 4 * n, 4) for n in range(count)]
            ),
            dataSize=4 * count,
            pData=ffi.new("uint32_t[]", constants),
        )
        stage = struct(
            "VkPipelineShaderStageCreateInfo",
            flags=_FULL_SUBGROUPS if COOPERATIVE_MATRIX in interface.capabilities else 0,
            stage=COMPUTE,
            module=module,
            pName=name,
            pSpecializationInfo=given if constants else NULL,
        )
        info = struct("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        return create(
            lib.vkCreateComputePipelines, "VkPipeline", self._device.handle, cache, 1, info
        )

    def _contents(self, cache: Any) -> bytes:
        device, size = self._device.handle, ffi.new("size_t *")
        check(lib.vkGetPipelineCacheData(device, cache, size, NULL), "read a pipeline cache")
        data = ffi.new("char[]", size[0])
        check(lib.vkGetPipelineCacheData(device, cache, size, data), "read a pipeline cache")
        return bytes(ffi.buffer(data, size[0]))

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
    width, subgroup = interface.workgroup[0], device.adapter.more.subgroupSize
    if COOPERATIVE_MATRIX in interface.capabilities and width % subgroup:
        raise ValueError(
            f"The kernel uses cooperative matrices, and has {width} invocations along x in a "
            f"workgroup. On {name}, make that a multiple of {subgroup} (dev.limits.subgroup_size)."
        )
    most_buffers = min(
        limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers
    )
    most_blocks = min(
        limits.maxPerStageDescriptorUniformBuffers, limits.maxDescriptorSetUniformBuffers
    )
    blocks = [buffer.min_bytes for buffer in interface.buffers if buffer.is_uniform]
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
        (len(interface.buffers) - len(blocks), most_buffers, "buffers"),
        (len(blocks), most_blocks, "uniform blocks"),
        (len(interface.buffers), limits.maxPerStageResources, "buffers and uniform blocks"),
        (max(blocks, default=0), limits.maxUniformBufferRange, "bytes in a uniform block"),
        # A driver sets room aside for every binding up to the last.
        (last_binding + 1, device.adapter.more.maxPerSetDescriptors, "binding numbers"),
    ):
        if needed > allowed:
            raise ValueError(
                f"The kernel has {needed:,} {what}, but {name} allows {allowed:,}. Use fewer."
            )

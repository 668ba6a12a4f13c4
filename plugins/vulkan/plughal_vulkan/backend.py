"""The hooks. Modules that need the Vulkan loader are imported only once a hook asks for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hal.plugin import (
    Backend,
    Binding,
    Bytes,
    DeviceInfo,
    Export,
    Items,
    Kind,
    Limits,
    Program,
    Region,
    concurrent,
    hookimpl,
)
from plughal_vulkan.memory_types import candidates
from plughal_vulkan.settings import is_on

if TYPE_CHECKING:
    from plughal_vulkan.kernels import Kernel, Layouts
    from plughal_vulkan.memory import Allocation
    from plughal_vulkan.stamps import Stamp
    from plughal_vulkan.streams import Recording, Stream
    from plughal_vulkan.validated import Sources

#: Towards filling a batch, an invocation counts as copying this many bytes.
_INVOCATION_BYTES = 16


class NativeMemory(NamedTuple):
    """`Tensor.native`."""

    #: The VkBuffer, and where the tensor starts in it.
    buffer: int
    offset: int


class NativeStream(NamedTuple):
    """`Stream.native`: Vulkan's handles, as integers."""

    instance: int
    physical_device: int
    device: int
    queue: int
    queue_family: int


class VulkanBackend(Backend):
    api_version = 1
    exports_outlive = True  # an exported descriptor has a reference to its memory
    priority = 10
    kernel_forms = ("spirv",)

    @hookimpl
    def hal_devices(self) -> list[DeviceInfo]:
        from plughal_vulkan.instance import adapters

        self._adapters = adapters()
        return [
            DeviceInfo(
                backend="vulkan",
                index=index,
                name=adapter.name,
                memory=candidates(adapter.memory_types, "storage")[0].heap_bytes,
                software=adapter.is_software,
            )
            for index, adapter in enumerate(self._adapters)
        ]

    @hookimpl
    def hal_open(self, info: DeviceInfo) -> Limits:
        from plughal_vulkan.device import Device
        from plughal_vulkan.items import ItemCopier, item_types
        from plughal_vulkan.stamps import Stamps

        adapter = self._adapters[info.index]
        self._staged = is_on("HAL_VULKAN_STAGING") or adapter.is_discrete
        self._device = Device(adapter)
        self._awaited_by_queue: dict[Any, Sources] = {}
        self._stamps = Stamps(self._device)
        self._layouts: Layouts = {}
        self._items = ItemCopier(self._device, self._layouts)
        limits = adapter.limits
        return Limits(
            alignment=limits.minStorageBufferOffsetAlignment,
            size_step=4,  # AMD's drivers round a binding's range up to whole words
            max_binding_bytes=limits.maxStorageBufferRange,
            max_workgroups=tuple(limits.maxComputeWorkGroupCount),
            max_workgroup_size=tuple(limits.maxComputeWorkGroupSize),
            max_workgroup_invocations=limits.maxComputeWorkGroupInvocations,
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_scalar_bytes=limits.maxPushConstantsSize,
            uniform_alignment=limits.minUniformBufferOffsetAlignment,
            subgroup_size=adapter.more.subgroupSize,
            features=self._device.features.names,
            item_types=item_types(self._device),
        )

    @hookimpl
    def hal_close(self) -> None:
        self._device.quiesce()
        self._items.close()
        self._device.close()

    @hookimpl
    @concurrent
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Allocation:
        from plughal_vulkan.memory import allocate

        return allocate(self._device, nbytes, kind, exportable, self._staged)

    @hookimpl
    def hal_free(self, memory: Allocation) -> None:
        self._device.quiesce()
        memory.destroy()

    @hookimpl
    def hal_flush(self, memory: Allocation, offset: int, nbytes: int) -> None:
        memory.flush(offset, nbytes)

    @hookimpl
    def hal_invalidate(self, memory: Allocation, offset: int, nbytes: int) -> None:
        memory.invalidate(offset, nbytes)

    @hookimpl
    @concurrent
    def hal_register(self, array: Bytes) -> Allocation | None:
        from plughal_vulkan.exchange import register

        return register(self._device, array)

    @hookimpl
    def hal_native_memory(self, memory: Allocation, offset: int) -> NativeMemory:
        from plughal_vulkan.api import number_of

        return NativeMemory(number_of(memory.buffer), offset)

    @hookimpl
    def hal_native_stream(self, stream: Stream) -> NativeStream:
        from plughal_vulkan.api import number_of

        adapter = self._device.adapter
        handles = adapter.instance, adapter.handle, self._device.handle, stream.queue
        instance, physical_device, device, queue = map(number_of, handles)
        return NativeStream(instance, physical_device, device, queue, adapter.families[0][0])

    @hookimpl
    def hal_export(self, memory: Allocation) -> Export:
        from plughal_vulkan.exchange import export

        return export(memory)

    @hookimpl
    def hal_import(self, export: Export) -> Allocation:
        from plughal_vulkan.exchange import import_export

        return import_export(self._device, export)

    @hookimpl
    def hal_hand_over(self, stream: Stream, memory: Allocation, offset: int, nbytes: int) -> None:
        stream.release(memory, offset, nbytes)

    @hookimpl
    def hal_take_over(self, stream: Stream, memory: Allocation, offset: int, nbytes: int) -> None:
        stream.acquire(memory, offset, nbytes)

    @hookimpl
    def hal_copy(
        self, stream: Stream, source: Allocation, target: Allocation, regions: Sequence[Region]
    ) -> None:
        stream.batch().copy(source, target, regions)
        stream.add(regions[0][2] * len(regions))

    @hookimpl
    def hal_fill(
        self, stream: Stream, target: Allocation, offset: int, nbytes: int, word: int
    ) -> None:
        stream.batch().fill(target, offset, nbytes, word)
        stream.add(nbytes)

    @hookimpl
    def hal_copy_items(self, stream: Stream, source: Items, target: Items) -> None:
        self._items.copy(stream.batch(), source, target)
        stream.add(math.prod(target.shape) * _INVOCATION_BYTES)

    @hookimpl
    def hal_barrier(self, stream: Stream) -> None:
        stream.barrier()

    @hookimpl
    def hal_stream(self) -> Stream:
        from plughal_vulkan.streams import Stream
        from plughal_vulkan.validated import ValidatedStream

        if self._device.adapter.is_validated:
            return ValidatedStream(self._device, self._awaited_by_queue)
        return Stream(self._device)

    @hookimpl
    def hal_drop(self, handle: Stream | Kernel | Recording) -> None:
        self._device.quiesce()
        handle.destroy()

    @hookimpl
    def hal_record(self, stream: Stream) -> tuple[Stream, int]:
        return stream, stream.submit()

    @hookimpl
    def hal_wait(self, stream: Stream, event: tuple[Stream, int]) -> None:
        stream.follow(*event)

    @hookimpl
    def hal_sync(self, event: tuple[Stream, int], timeout: float) -> bool:
        return event[0].reached(event[1], timeout)

    @hookimpl
    def hal_stamp(self, stream: Stream) -> Stamp:
        return self._stamps.write(stream)

    @hookimpl
    def hal_elapsed(self, earlier: Stamp, later: Stamp) -> float:
        return self._stamps.elapsed(earlier, later)

    @hookimpl
    @concurrent
    def hal_kernel(self, program: Program) -> Kernel:
        from plughal_vulkan.kernels import Kernel

        assert program.interface is not None
        return Kernel(self._device, program.code, program.interface, self._layouts)

    @hookimpl
    def hal_launch(
        self,
        stream: Stream,
        kernel: Kernel,
        size: tuple[int, int, int],
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
    ) -> None:
        stream.batch().launch(kernel, size, bindings, scalars)
        stream.add(size[0] * size[1] * size[2] * _INVOCATION_BYTES)

    @hookimpl
    def hal_dispatch(
        self,
        stream: Stream,
        kernel: Kernel,
        size: Binding,
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
        shared_bytes: int,
    ) -> None:
        stream.batch().launch(kernel, size, bindings, scalars)
        stream.add(0)

    @hookimpl
    def hal_capture(self, record: Callable[[Recording], None]) -> Recording:
        from plughal_vulkan.streams import Recording

        return Recording(self._device, record)

    @hookimpl
    def hal_replay(self, stream: Stream, recording: Recording) -> None:
        stream.submit(recording.batch())

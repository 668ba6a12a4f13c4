"""Stands in for the plugin's `lib`. It tells an `Order` of each call, and passes most on."""

import random
import threading
from dataclasses import dataclass, field

from support.vulkan_queues import order as rules

_SIMULTANEOUS_USE, _UNIFORM_BUFFER, _TIMEOUT = 0x4, 6, 2
_HARMLESS = ("vkCmdPushConstants", "vkCmdWriteTimestamp")


@dataclass
class _Recorded:
    """A command buffer. Each step is a method of the `Order`, and its arguments after the queue."""

    is_reusable: bool
    steps: list = field(default_factory=list)
    objects: list = field(default_factory=list)
    queries: list = field(default_factory=list)
    pipeline: object = None
    descriptors: object = None
    is_submitted: bool = False


class Driver:
    def __init__(self, seed, is_coherent):
        from plughal_vulkan import api

        self._api, self._real, self._lock = api, api.lib, threading.RLock()
        self._chance = random.Random(seed)
        self.order = rules.Order(is_coherent)
        #: Each pipeline's buffers, as its interface describes them.
        self.parameters = {}
        self._recorded, self._sets, self._buffers, self._mappings = {}, {}, {}, {}
        self._queue = None

    def __getattr__(self, name):
        """A method `_on_X` is told of vkX. One named `_for_X` takes its place."""
        methods, real = vars(Driver), getattr(self._real, name)
        watcher, stand_in = (methods.get(f"_{way}_{name[2:]}") for way in ("on", "for"))

        def call(*arguments):
            with self._lock:
                if stand_in:
                    return stand_in(self, *arguments)
                if watcher:
                    watcher(self, *arguments)
                elif name.startswith("vkDestroy"):
                    self._destroy(arguments[1], name)
                elif name.startswith("vkCmd") and name not in _HARMLESS:
                    self.order.faults.append(f"not modelled: {name}")
                return real(*arguments)

        return call

    def touch(self, start, stop, is_write):
        """Note that the host uses these addresses, if they are in the device's memory."""
        with self._lock:
            for memory, (base, size) in self._mappings.items():
                if base <= start < base + size:
                    buffer = self._buffers[memory]
                    self.order.host_access(buffer, start - base, stop - base, is_write)

    def _destroy(self, thing, action):
        self.order.check_idle(thing, action)
        self.order.forget(thing)

    # ruff: disable[N802]

    def _on_CreateDevice(self, adapter, info, *_):
        info.pQueueCreateInfos.queueCount = 1

    def _for_GetDeviceQueue(self, device, family, index, found):
        self._real.vkGetDeviceQueue(device, family, 0, found)
        self._queue, found[0] = found[0], self._api.ffi.cast("VkQueue", index + 1)

    def _for_QueueSubmit(self, handle, count, info, fence):
        api, order, queue = self._api, self.order, self._api.number_of(handle) - 1
        values = api.ffi.cast("VkTimelineSemaphoreSubmitInfo *", info.pNext)
        waits = [
            (info.pWaitSemaphores[n], values.pWaitSemaphoreValues[n], info.pWaitDstStageMask[n])
            for n in range(info.waitSemaphoreCount)
        ]
        signals = [
            (info.pSignalSemaphores[n], values.pSignalSemaphoreValues[n])
            for n in range(info.signalSemaphoreCount)
        ]
        order.begin_submission(queue, waits)
        objects = [each[0] for each in (*waits, *signals)]
        for buffer in info.pCommandBuffers[0 : info.commandBufferCount]:
            recorded = self._recorded[buffer]
            if recorded.is_submitted and not recorded.is_reusable:
                order.faults.append("submitted twice: a command buffer for one use")
            recorded.is_submitted = True
            for query in recorded.queries:
                order.check_idle(query, "vkCmdResetQueryPool")
            for step, *arguments in recorded.steps:
                step(queue, *arguments)
            objects += [buffer, *recorded.objects, *recorded.queries]
        order.end_submission(queue, signals, objects)
        buffers = {name: getattr(info, name) for name in ("commandBufferCount", "pCommandBuffers")}
        plain = api.struct("VkSubmitInfo", **buffers)
        result = self._real.vkQueueSubmit(self._queue, count, plain, fence)
        return result or self._real.vkQueueWaitIdle(self._queue)

    def _for_WaitSemaphores(self, device, info, timeout):
        """Most polls fail, so that work stays pending for as long as it can."""
        awaited = info.pSemaphores[0], info.pValues[0]
        if not (timeout or self.order.is_submitted(*awaited)):
            return _TIMEOUT
        is_implied = self.order.has_seen(*awaited)
        if not (timeout or is_implied or self._chance.random() < 0.2):
            return _TIMEOUT
        self.order.host_wait(*awaited)
        return 0

    def _on_DeviceWaitIdle(self, device):
        self.order.wait_for_idle()

    def _on_GetQueryPoolResults(self, device, pool, index, *_):
        # Even with the flag that waits, it may give the result from before a pending reset.
        self.order.check_idle((pool, index), "vkGetQueryPoolResults")

    def _on_BindBufferMemory(self, device, buffer, memory, offset):
        self._buffers[memory] = buffer

    def _for_MapMemory(self, device, memory, offset, size, flags, address):
        result = self._real.vkMapMemory(device, memory, offset, size, flags, address)
        self._mappings[memory] = self._api.number_of(address[0]), size
        return result

    def _on_FreeMemory(self, device, memory, _):
        self._mappings.pop(memory, None)

    def _on_FlushMappedMemoryRanges(self, device, count, span, is_flush=True):
        self.order.sync(self._buffers[span.memory], span.offset, span.offset + span.size, is_flush)

    def _on_InvalidateMappedMemoryRanges(self, device, count, span):
        self._on_FlushMappedMemoryRanges(device, count, span, is_flush=False)

    def _on_UpdateDescriptorSets(self, device, count, writes, *_):
        for write in writes[0:count]:
            self.order.check_idle(write.dstSet, "vkUpdateDescriptorSets")
            found, is_uniform = write.pBufferInfo, write.descriptorType == _UNIFORM_BUFFER
            place = found.buffer, found.offset, found.offset + found.range
            self._sets.setdefault(write.dstSet, {})[write.dstBinding] = place, is_uniform

    def _on_BeginCommandBuffer(self, handle, info):
        self.order.check_idle(handle, "vkBeginCommandBuffer")
        self._recorded[handle] = _Recorded(bool(info.flags & _SIMULTANEOUS_USE))

    def _on_FreeCommandBuffers(self, device, pool, count, handles):
        self._destroy(handles[0], "vkFreeCommandBuffers")

    def _on_CmdPipelineBarrier(self, handle, source, target, flags, count, barriers, *_):
        """A buffer's barrier counts only as the execution dependency that it also is."""
        masks = [(barriers[n].srcAccessMask, barriers[n].dstAccessMask) for n in range(count)]
        self._recorded[handle].steps.append((self.order.barrier, source, target, masks))

    def _on_CmdResetQueryPool(self, handle, pool, index, count):
        self._recorded[handle].queries.append((pool, index))

    def _on_CmdCopyBuffer(self, handle, source, target, count, regions):
        accesses = []
        for n in range(count):
            read, written, size = regions[n].srcOffset, regions[n].dstOffset, regions[n].size
            accesses.append((source, read, read + size, rules.TRANSFER, rules.TRANSFER_READ))
            accesses.append((target, written, written + size, rules.TRANSFER, rules.TRANSFER_WRITE))
        self._record(handle, accesses)

    def _on_CmdFillBuffer(self, handle, target, start, size, word):
        self._record(handle, [(target, start, start + size, rules.TRANSFER, rules.TRANSFER_WRITE)])

    def _on_CmdBindPipeline(self, handle, point, pipeline):
        self._recorded[handle].pipeline = pipeline

    def _on_CmdBindDescriptorSets(self, handle, point, layout, first, count, sets, *_):
        self._recorded[handle].descriptors = sets[0]

    def _on_CmdDispatch(self, handle, *_, accesses=()):
        """A kernel is taken to read all that is bound to it, and to write all that it may."""
        recorded, accesses = self._recorded[handle], list(accesses)
        recorded.objects += [recorded.pipeline, recorded.descriptors]
        for parameter in self.parameters[recorded.pipeline]:
            place, is_uniform = self._sets[recorded.descriptors][parameter.binding]
            kinds = [rules.UNIFORM_READ if is_uniform else rules.SHADER_READ]
            kinds += [rules.SHADER_WRITE] * parameter.writable
            accesses += [(*place, rules.COMPUTE, kind) for kind in kinds if place[0]]
        self._record(handle, accesses)

    def _on_CmdDispatchIndirect(self, handle, buffer, start):
        counts = buffer, start, start + 12, rules.INDIRECT, rules.INDIRECT_READ
        self._on_CmdDispatch(handle, accesses=[counts])

    # ruff: enable[N802]

    def _record(self, handle, accesses):
        self._recorded[handle].steps.append((self.order.command, accesses))
        self._recorded[handle].objects += [access[0] for access in accesses]

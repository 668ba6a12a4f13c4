"""Streams, which gather commands into batches and count their submissions on a timeline semaphore.

State is changed just before the driver call that it describes, with no Python call in between. So
Ctrl-C cannot come between the two.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from plughal_vulkan.api import NULL, check, ffi, lib, struct, vk
from plughal_vulkan.batch import OFTEN, ONCE, Batch
from plughal_vulkan.device import Device
from plughal_vulkan.memory import Allocation

#: A batch is submitted, without waiting to be asked, once its commands move this many bytes or
#: there are 64 of them.
_FULL = 1 << 20
_LIGHTEST = _FULL // 64
_SPARE_BATCHES = 8
_ALL_COMMANDS = vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT


class Stream:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.queue = next(device.queues)
        self.semaphore, value = device.take_semaphore()
        self._submitted = self._finished = self._stamped = value
        self._batch: Batch | None = None
        self._weight = 0
        #: The ranges that the next batch must first acquire. There are none while one is open.
        self._arriving: set[tuple[Allocation, int, int]] = set()
        #: The other streams that the next submission waits for, each with a value.
        self._awaited: dict[Stream, int] = {}
        self._running: deque[tuple[int, Batch]] = deque()
        self._batches: set[Batch] = set()
        # Structs that are made once, since making one costs more than a call.
        self._buffers = ffi.new("VkCommandBuffer[2]")
        self._signal = ffi.new("uint64_t *")
        self._submit = self._submit_info({})
        self._wait_infos: list[tuple[Any, Any]] = []

    def batch(self) -> Batch:
        """The batch to record into. Call `add` afterwards."""
        batch = self._batch
        if batch is not None:
            if batch.is_open:
                return batch
            self.submit()
        running = self._running
        if running and (running[0][0] <= self._finished or self.reached(running[0][0], 0)):
            batch = running.popleft()[1]
            while len(running) > _SPARE_BATCHES and running[_SPARE_BATCHES][0] <= self._finished:
                self._batches.remove(surplus := running.popleft()[1])
                surplus.destroy()
        else:
            self._batches.add(batch := Batch(self._device))
        batch.begin(ONCE)
        if self._arriving:
            for each in self._arriving:
                batch.acquire(*each)
            self._batch, self._weight, self._arriving = batch, 0, set()
        else:
            self._batch, self._weight = batch, 0
        return batch

    def add(self, weight: int) -> None:
        self._weight += weight if weight > _LIGHTEST else _LIGHTEST
        if self._weight >= _FULL:
            self.submit()

    def barrier(self) -> None:
        # Acquiring is a barrier for its own range, and other work that is over needs none.
        if not self._arriving or self._finished < self._submitted:
            self.batch().barrier()

    def acquire(self, memory: Allocation, offset: int, nbytes: int) -> None:
        if self._batch is None:
            self._arriving.add((memory, offset, nbytes))
        else:
            self.batch().acquire(memory, offset, nbytes)
            self.add(0)

    def release(self, memory: Allocation, offset: int, nbytes: int) -> None:
        """A range that was never acquired is still released, so passing it on submits nothing."""
        if (memory, offset, nbytes) in self._arriving:
            self._arriving.remove((memory, offset, nbytes))
        else:
            self.batch().release(memory, offset, nbytes)
            self.add(0)

    def note_stamp(self) -> int:
        """The open batch has one. Return the value that the semaphore has once that has run."""
        self._stamped = self._submitted + 1
        return self._stamped

    def follow(self, other: "Stream", value: int) -> None:
        """The batch so far waits as well. That is safe, since `value` has been submitted."""
        if self._stamped > self._submitted:  # but a stamp would then be late
            self.submit()
        self._awaited[other] = max(value, self._awaited.get(other, 0))

    def submit(self, recording: Batch | None = None) -> int:
        """Submit what there is, and return the value that the semaphore has once that has run."""
        batch, device, count = self.batch() if self._arriving else self._batch, self._device, 0
        if batch is not None:
            if batch.is_open and (result := batch.end()):
                device.check_work(result, "finish a batch")
            self._buffers[0], count = batch.handle, 1
        if recording is not None:
            self._buffers[count] = recording.handle
            count += 1
        if device.loss is not None:
            device.check_work(0, "submit work")
        if not (count or self._awaited):
            return self._submitted
        info = self._submit_info(self._awaited) if self._awaited else self._submit
        info.commandBufferCount = count
        self._signal[0] = self._submitted = value = self._submitted + 1
        self._batch, self._awaited = None, {}
        result = lib.vkQueueSubmit(self.queue, 1, info, NULL)
        if batch is not None:
            self._running.append((value, batch))
        if result:
            device.check_work(result, "submit work")
        return value

    def reached(self, value: int, timeout: float) -> bool:
        """Safe in several threads at once, and beside the other methods."""
        device = self._device
        if device.loss is None and value > self._finished:
            try:
                info, awaited = pair = self._wait_infos.pop()
            except IndexError:
                info, awaited = pair = self._wait_info()
            awaited[0] = value
            result = lib.vkWaitSemaphores(device.handle, info, int(min(timeout, 1e9) * 1e9))
            self._wait_infos.append(pair)
            if result:
                device.check_work(result, "wait for work")
                return False
            if value > self._finished:
                self._finished = value
        elif device.loss is not None:
            device.check_work(0, "wait for work")
        return True

    def destroy(self) -> None:
        for batch in self._batches:
            batch.destroy()
        self._device.spare_semaphores.append((self.semaphore, self._submitted))

    def _submit_info(self, awaited: "dict[Stream, int]") -> Any:
        values = struct(
            "VkTimelineSemaphoreSubmitInfo",
            waitSemaphoreValueCount=len(awaited),
            pWaitSemaphoreValues=ffi.new("uint64_t[]", list(awaited.values())),
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._signal,
        )
        return struct(
            "VkSubmitInfo",
            pNext=values,
            waitSemaphoreCount=len(awaited),
            pWaitSemaphores=ffi.new("VkSemaphore[]", [other.semaphore[0] for other in awaited]),
            pWaitDstStageMask=ffi.new("VkPipelineStageFlags[]", [_ALL_COMMANDS] * len(awaited)),
            pCommandBuffers=self._buffers,
            signalSemaphoreCount=1,
            pSignalSemaphores=self.semaphore,
        )

    def _wait_info(self) -> tuple[Any, Any]:
        value = ffi.new("uint64_t *")
        fields = {"semaphoreCount": 1, "pSemaphores": self.semaphore, "pValues": value}
        return struct("VkSemaphoreWaitInfo", **fields), value


class Recording:
    """Stands in for a stream while a capture is recorded, as one batch that is never full."""

    def __init__(self, device: Device, record: "Callable[[Recording], None]") -> None:
        self._batch = Batch(device)
        try:
            self._batch.begin(OFTEN)
            record(self)
            check(self._batch.end(), "record a capture")
        except BaseException:
            self.destroy()
            raise

    def batch(self) -> Batch:
        return self._batch

    def add(self, weight: int) -> None:
        pass

    def barrier(self) -> None:
        self._batch.barrier()

    def destroy(self) -> None:
        self._batch.destroy()

"""Raw Vulkan calls, on one thread, with prebuilt structs. The backend's code only sets up."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.kernels.reflection import reflect
from hal.kernels.tools import compile_glsl
from hal.plugin import Source
from plughal_vulkan.api import NULL, ffi, lib, struct, vk
from plughal_vulkan.batch import OFTEN, ONCE, Batch
from plughal_vulkan.device import Device
from plughal_vulkan.exchange import register
from plughal_vulkan.instance import adapters
from plughal_vulkan.kernels import Kernel
from plughal_vulkan.memory import allocate

_STAGES = vk.VK_PIPELINE_STAGE_TRANSFER_BIT | vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_COMPUTE, _HOST = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_PIPELINE_STAGE_HOST_BIT
_WRITES = vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_READS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_SHADER_READ_BIT
_BARRIER = struct("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_TO_HOST = struct(
    "VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT
)


class Raw:
    def __init__(self, staged: bool) -> None:
        self.device = Device(adapters()[0])
        self._staged = staged or self.device.adapter.is_discrete
        self._queue = next(self.device.queues)
        self._fence = ffi.new("VkFence *", self.device.keep("Fence"))

    def _recorder(
        self, record: Callable[[Any], None], usage: Any
    ) -> tuple[Callable[[], None], ...]:
        """Return a function that records a command buffer, and one that runs it and waits."""
        commands, device = Batch(self.device).handle, self.device.handle
        queue, fence = self._queue, self._fence
        pointer = ffi.new("VkCommandBuffer *", commands)
        submit = struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=pointer)

        def write() -> None:
            lib.vkBeginCommandBuffer(commands, usage)
            record(commands)
            lib.vkCmdPipelineBarrier(commands, _STAGES, _HOST, 0, 1, _TO_HOST, 0, NULL, 0, NULL)
            lib.vkEndCommandBuffer(commands)

        def run() -> None:
            lib.vkQueueSubmit(queue, 1, submit, fence[0])
            lib.vkWaitForFences(device, 1, fence, 1, 1 << 62)
            lib.vkResetFences(device, 1, fence)

        return write, run

    def transfers(self, nbytes: int, tensor: Any = None) -> dict[str, Callable[..., Any]]:
        """Functions that move an array of bytes: up, down into `out`, and up and back."""
        tensor = tensor or allocate(self.device, nbytes, "device", False, self._staged)
        there, back = (allocate(self.device, nbytes, "host", False, True) for _ in range(2))
        region = ffi.new("VkBufferCopy *", (0, 0, nbytes))

        def send(commands: Any) -> None:
            lib.vkCmdCopyBuffer(commands, there.buffer, tensor.buffer, 1, region)

        def fetch(commands: Any) -> None:
            lib.vkCmdCopyBuffer(commands, tensor.buffer, back.buffer, 1, region)

        def both(commands: Any) -> None:
            send(commands)
            _barrier(commands)
            fetch(commands)

        def mover(record: Callable[[Any], None]) -> Callable[..., Any]:
            write, run = self._recorder(record, ONCE)
            is_staged = tensor.view is None
            inbox, outbox = (there.view, back.view) if is_staged else (tensor.view,) * 2

            def move(array: Any, out: Any) -> Any:
                if array is not None:
                    inbox[...] = array
                if is_staged:
                    write()
                    run()
                if out is not None:
                    out[...] = outbox
                return out

            return move

        return {"up": mover(send), "down": mover(fetch), "both": mover(both)}

    def one_copy(self, data: Any) -> tuple[dict[str, Callable[[], Any]], Callable[[], Any]]:
        """Functions that copy a bundle to the device in one piece, and one that reads it back.

        If the device must do the copy and cannot read the bundle, the bytes lie ready for it,
        or else go through staging.
        """
        tensor = allocate(self.device, data.nbytes, "device", False, self._staged)
        moves = self.transfers(data.nbytes, tensor)
        runs = {"raw": functools.partial(moves["up"], data, None)}
        if tensor.view is None:
            if (ready := register(self.device, data)) is None:
                runs["raw, through staging"] = runs["raw"]
                ready = allocate(self.device, data.nbytes, "host", False, True)
                ready.view[...] = data
            region = ffi.new("VkBufferCopy *", (0, 0, data.nbytes))
            write, runs["raw"] = self._recorder(
                lambda commands: lib.vkCmdCopyBuffer(
                    commands, ready.buffer, tensor.buffer, 1, region
                ),
                OFTEN,
            )
            write()
        return runs, lambda: moves["down"](None, np.empty_like(data))

    def launches(self, glsl: str, nbytes: int, count: int) -> tuple[Callable[[], None], Any]:
        """A function that runs `count` launches on one buffer and waits, and one that reads it.

        One launch is recorded each time. Several are recorded once.
        """
        code = compile_glsl(Source(text=glsl, name="raw.comp"))
        kernel = Kernel(self.device, code, reflect(code, None), {})
        memory = allocate(self.device, nbytes, "device", False, self._staged)
        moves = self.transfers(nbytes, memory)
        moves["up"](0, None)

        def read() -> Any:
            return moves["down"](None, np.empty(nbytes, np.uint8)).view(np.uint32)

        sets = Batch(self.device)._set_for(kernel.set_layout, ((memory, 0, nbytes),))
        groups = nbytes // 4 // kernel.workgroup[0]

        def record(commands: Any) -> None:
            lib.vkCmdBindPipeline(commands, _COMPUTE, kernel.pipeline)
            lib.vkCmdBindDescriptorSets(commands, _COMPUTE, kernel.layout, 0, 1, sets, 0, NULL)
            for index in range(count):
                if index:
                    _barrier(commands)
                lib.vkCmdDispatch(commands, groups, 1, 1)

        write, run = self._recorder(record, ONCE if count == 1 else OFTEN)
        if count > 1:
            write()
            return run, read

        def write_and_run() -> None:
            write()
            run()

        return write_and_run, read


def _barrier(commands: Any) -> None:
    lib.vkCmdPipelineBarrier(commands, _STAGES, _STAGES, 0, 1, _BARRIER, 0, NULL, 0, NULL)

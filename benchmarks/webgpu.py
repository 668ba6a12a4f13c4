"""wgpu at its best: buffers and bind groups made once, and a blocking poll instead of promises."""

from collections.abc import Callable
from typing import Any

import numpy as np
import wgpu

_USAGE = wgpu.BufferUsage
STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
_MAPPABLE = "mappable-primary-buffers"


class Wgpu:
    def __init__(self, device_name: str) -> None:
        adapter = next(
            each
            for each in wgpu.gpu.enumerate_adapters_sync()
            if (each.info["backend_type"], each.info["device"]) == ("Vulkan", device_name)
        )
        # On a discrete GPU, that would put its buffers where they are slow to read and to use.
        self.can_map = (
            _MAPPABLE in adapter.features and adapter.info["adapter_type"] != "DiscreteGPU"
        )
        self.device = adapter.request_device_sync(
            required_features=["immediates", *[_MAPPABLE] * self.can_map],
            required_limits={"max-immediate-size": 4},
        )
        self.queue = self.device.queue
        # Private, and several times faster than on_submitted_work_done_sync().
        self.wait = self.device._poll_wait

    def _map(self, buffer: Any, mode: str) -> None:
        promise = buffer.map_async(mode)
        self.wait()
        promise.sync_wait()

    def _read(self, buffer: Any, out: Any) -> Any:
        self._map(buffer, "READ_NOSYNC")
        out[...] = np.frombuffer(buffer.read_mapped(copy=False), np.uint8)
        buffer.unmap()
        return out

    def transfers(self, nbytes: int, how: str) -> dict[str, Callable[..., Any]]:
        """Like `Raw.transfers`, by "write_buffer", a reused "staging" buffer, or "mapped"."""
        device, queue = self.device, self.queue
        mapping = _USAGE.MAP_READ | _USAGE.MAP_WRITE if how == "mapped" else 0
        tensor = device.create_buffer(size=nbytes, usage=STORAGE | mapping)
        there = device.create_buffer(size=nbytes, usage=_USAGE.MAP_WRITE | _USAGE.COPY_SRC)
        back = device.create_buffer(size=nbytes, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)

        def write(buffer: Any, array: Any) -> None:
            self._map(buffer, "WRITE")
            buffer.write_mapped(array)
            buffer.unmap()

        def mapped(array: Any, out: Any) -> Any:
            if array is not None:
                write(tensor, array)
            return None if out is None else self._read(tensor, out)

        def staged(array: Any, out: Any) -> Any:
            encoder = device.create_command_encoder()
            if array is not None and how == "staging":
                write(there, array)
                encoder.copy_buffer_to_buffer(there, 0, tensor, 0, nbytes)
            elif array is not None:
                queue.write_buffer(tensor, 0, array)
            if out is not None:
                encoder.copy_buffer_to_buffer(tensor, 0, back, 0, nbytes)
            queue.submit([encoder.finish()])
            return self.wait() if out is None else self._read(back, out)

        return dict.fromkeys(("up", "down", "both"), mapped if how == "mapped" else staged)

    def launches(self, wgsl: str, nbytes: int, count: int) -> tuple[Callable[[], None], Any]:
        """Like `Raw.launches`, with a function that reads the buffer. wgpu has no replay."""
        device, queue = self.device, self.queue
        module = device.create_shader_module(code=wgsl)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        buffer = device.create_buffer(size=nbytes, usage=STORAGE)
        group = device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0),
            entries=[{"binding": 0, "resource": {"buffer": buffer}}],
        )

        def run() -> None:
            encoder = device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            for _ in range(count):
                compute.dispatch_workgroups(nbytes // 256)
            compute.end()
            queue.submit([encoder.finish()])
            self.wait()

        return run, lambda: np.frombuffer(queue.read_buffer(buffer), np.uint32)

"""The drivers' own handles. CUDA's are in test_cuda_libraries.py."""

import ctypes
import inspect
import threading

import numpy as np
import pytest

import hal
from support.variants import parameters, prepare

pytestmark = pytest.mark.hazards


@pytest.fixture(params=parameters(["vulkan", "vulkan-staged"]))
def backend(request):
    return prepare(request, request.param)


class Raw:
    """Another library, which submits its own command buffers to a stream's queue."""

    def __init__(self, native):
        from plughal_vulkan import api

        self.api, ffi, lib = api, api.ffi, api.lib
        self.device = ffi.cast("VkDevice", native.device)
        self.queue = ffi.cast("VkQueue", native.queue)
        info = api.struct("VkCommandPoolCreateInfo", queueFamilyIndex=native.queue_family)
        self.pool = api.create(lib.vkCreateCommandPool, "VkCommandPool", self.device, info)

    def copy(self, source, target):
        api, ffi, lib = self.api, self.api.ffi, self.api.lib
        info = api.struct(
            "VkCommandBufferAllocateInfo", commandPool=self.pool, commandBufferCount=1
        )
        handles = ffi.new("VkCommandBuffer *")
        assert lib.vkAllocateCommandBuffers(self.device, info, handles) == 0
        assert lib.vkBeginCommandBuffer(handles[0], api.struct("VkCommandBufferBeginInfo")) == 0
        buffers = [ffi.cast("VkBuffer", each.native.buffer) for each in (source, target)]
        places = source.native.offset, target.native.offset, source.nbytes
        lib.vkCmdCopyBuffer(handles[0], *buffers, 1, ffi.new("VkBufferCopy *", places))
        assert lib.vkEndCommandBuffer(handles[0]) == 0
        submit = api.struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=handles)
        assert lib.vkQueueSubmit(self.queue, 1, submit, api.NULL) == 0

    def close(self):
        self.api.lib.vkDestroyCommandPool(self.device, self.pool, self.api.NULL)


@pytest.mark.parametrize("is_held", [False, True])
def test_raw_vulkan_commands_are_ordered_as_a_launch_is(device, kernels, hold, is_held):
    stream, other = device.stream(), device.stream()
    source, target = device.zeros(1 << 16, "u4"), device.zeros((2, 1 << 16), "u4")
    raw = Raw(stream.native)
    for value, writer in enumerate([stream, other] * 3):
        release = hold(stream) if is_held else lambda: None
        source.fill(value, stream=writer)
        stream.launch_native(lambda: raw.copy(source, target[1]), reads=source, writes=target[1])
        source.fill(99, stream=writer)
        writer.launch(kernels["step"], 1 << 16, writes=target[1], scalars=[1])
        release()
        assert [set(row) for row in target.numpy()] == [{0}, {value * 3 + 1}]
    stream.synchronize()
    raw.close()


INSIDE = {
    "a command": lambda stream, tensor: tensor.fill(1),
    "a write": lambda stream, tensor: tensor.write(np.ones(4, "u4")),
    "a read": lambda stream, tensor: tensor.numpy(),
    "an export": lambda stream, tensor: np.from_dlpack(tensor),
    "a wait": lambda stream, tensor: stream.synchronize(),
    "an event": lambda stream, tensor: stream.record(),
}


@pytest.mark.parametrize("use", INSIDE.values(), ids=INSIDE)
def test_a_native_function_cannot_use_its_device(device, hold, use):
    stream, tensor = device.stream(), device.zeros(4, "u4", "host")
    with pytest.raises(RuntimeError, match="function of launch_native cannot"):
        stream.launch_native(lambda: use(stream, tensor), writes=tensor)
    release = hold(stream)
    stream.launch_native(lambda: use(stream, tensor), writes=tensor)
    release()
    with pytest.raises(RuntimeError, match="function of launch_native cannot"):
        stream.synchronize(60)
    with pytest.raises(RuntimeError, match="function of launch_native cannot"):
        tensor.numpy()


def test_native_work_on_an_index_table_follows_the_work_on_its_tensors(device, hold):
    stream, other, tensor = device.stream(), device.stream(), device.zeros(4, "u4")
    table, called = device.transfers.index_table([tensor]), threading.Event()
    release = hold(other)
    tensor.fill(7, stream=other)
    stream.launch_native(called.set, reads=table)
    assert not called.is_set()
    release()
    stream.synchronize(60)
    assert called.is_set()


def test_what_a_native_function_raises_reaches_its_caller_and_the_stream_goes_on(device):
    stream, tensor = device.stream(), device.zeros(4, "u4")
    with pytest.raises(ZeroDivisionError):
        stream.launch_native(lambda: 1 / 0, writes=tensor)
    tensor.fill(2, stream=stream)
    assert tensor.numpy().tolist() == [2] * 4


def test_native_work_is_refused_where_it_could_not_be_ordered(device):
    stream, called = device.stream(), threading.Event()
    with pytest.raises(TypeError, match="plain function"):
        stream.launch_native(None)
    with pytest.raises(TypeError, match=r"reads\[0\] must be a Tensor"):
        stream.launch_native(called.set, reads=[np.ones(3)])
    with pytest.raises(RuntimeError, match="being captured"), stream.capture():
        stream.launch_native(called.set)
    with pytest.raises(TypeError, match="cannot run on another library's stream"):
        device.stream(native=stream.native)
    assert not called.is_set()


def test_a_tensor_on_the_host_gives_its_address():
    with hal.open("shm") as device:
        tensor = device.put(np.arange(8, dtype="u1"))
        assert ctypes.string_at(tensor[3:].native, 5) == bytes(range(3, 8))
        assert tensor[:0].native is None
        stream = device.stream()
        assert not hasattr(stream, "native")
        with pytest.raises(TypeError, match="no native streams"):
            stream.launch_native(print)
        tensor.free()
        with pytest.raises(hal.ClosedError):
            _ = tensor.native
        assert all(map(inspect.getmembers, (tensor, stream)))


@pytest.mark.isolated
def test_an_isolated_device_has_no_native_handles():
    with hal.open("shm", isolated=True) as device:
        for attempt in (lambda: device.empty(1, "u1").native, lambda: device.stream().native):
            with pytest.raises(AttributeError, match="An isolated device has no native"):
                attempt()

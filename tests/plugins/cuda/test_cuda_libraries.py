"""Tensors to and from other libraries: CuPy and torch on a GPU, and a simulated one without."""

import contextlib
import gc
import time
import types

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from hal.testing.watching import hook_calls
from support.variants import prepare

VALUES = np.arange(12, dtype="f4").reshape(3, 4)
#: Filling this many bytes twenty times keeps a GPU busy for some milliseconds.
BALLAST = 1 << 30


class CuPy:
    def __init__(self):
        self.cupy = cupy = pytest.importorskip("cupy")
        self.array = self.from_interface = cupy.asarray
        self.from_dlpack, self.numpy = cupy.from_dlpack, cupy.asnumpy
        self.finish = self.close = cupy.cuda.Device().synchronize
        self.ballast = cupy.empty(BALLAST, "u1")

    def own_stream(self):
        self.finish()
        return self.cupy.cuda.Stream(non_blocking=True)

    def stream(self):
        return self.cupy.cuda.get_current_stream()

    def on_stream(self, number):
        self.finish()
        return self.cupy.cuda.ExternalStream(number)

    def at(self, address, values):
        cuda = self.cupy.cuda
        memory = cuda.MemoryPointer(cuda.UnownedMemory(address, values.nbytes, None), 0)
        return self.cupy.ndarray(values.shape, values.dtype, memory)

    def fill_late(self, array, value):
        for _ in range(20):
            self.ballast.fill(1)
        array.fill(value)

    def address(self, array):
        return array.data.ptr

    def interface_only(self, array):
        class Holder:
            __cuda_array_interface__ = property(lambda _: array.__cuda_array_interface__)

        return Holder()


class Torch(CuPy):
    def __init__(self):
        self.torch = torch = pytest.importorskip("torch")
        self.array = self.from_interface = lambda values: torch.as_tensor(values, device="cuda")
        self.from_dlpack, self.numpy = torch.from_dlpack, lambda tensor: tensor.cpu().numpy()
        self.finish = self.close = torch.cuda.synchronize
        self.ballast = torch.empty(BALLAST, dtype=torch.uint8, device="cuda")

    def own_stream(self):
        self.finish()
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def stream(self):
        return self.torch.cuda.current_stream()

    def on_stream(self, number):
        self.finish()
        return self.torch.cuda.stream(self.torch.cuda.ExternalStream(number))

    def at(self, address, values):
        found = {"version": 2, "data": (address, False), "shape": values.shape}
        found["typestr"] = values.dtype.str
        return self.from_interface(types.SimpleNamespace(__cuda_array_interface__=found))

    def fill_late(self, array, value):
        for _ in range(20):
            self.ballast.fill_(1)
        array.fill_(value)

    def address(self, array):
        return array.data_ptr()


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=pytest.mark.cupy),
        pytest.param(CuPy, marks=pytest.mark.cuda),
        pytest.param(Torch, marks=pytest.mark.cuda),
    ]
)
def library(request):
    if request.param == "simulated":
        machine = request.getfixturevalue("machine")
        from support.cuda_sim.library import Library

        found = Library(machine)
    else:
        prepare(request, "cuda")
        found = request.param()
    yield found
    gc.collect()
    found.close()


@pytest.fixture
def gpu(library):
    with hal.open("cuda:0") as device:
        yield device


@pytest.fixture(params=["the default stream", "a stream of its own"])
def their_stream(request, library):
    return contextlib.nullcontext if "default" in request.param else library.own_stream


@pytest.fixture(params=["from_dlpack", "from_interface"])
def take(request, library):
    return getattr(library, request.param)


@pytest.fixture(params=["DLPack", "the array interface"])
def offer(request, library):
    return (lambda array: array) if request.param == "DLPack" else library.interface_only


def test_an_export_shares_memory_and_follows_queued_work(gpu, library, take):
    tensor = gpu.put(VALUES)
    tensor[2].fill(5, stream=gpu.stream())
    theirs = take(tensor[1:])
    assert library.address(theirs) == tensor.native + 16
    assert library.numpy(theirs).tolist() == [[4, 5, 6, 7], [5] * 4]
    tensor.fill(6, stream=gpu.stream())
    assert (library.numpy(theirs) == 6).all()


def test_an_export_keeps_its_order(gpu, library, take):
    assert_same(library.numpy(take(gpu.put(VALUES.T, keep_order=True))), VALUES.T)


@pytest.mark.parametrize("count", [4, 1 << 20])
def test_commands_come_after_the_consumers_work(gpu, library, take, their_stream, count):
    tensor = gpu.zeros(count, "f4")
    with their_stream():
        theirs = take(tensor)
        library.fill_late(theirs, 1)
        assert (tensor.numpy() == 1).all()
        library.fill_late(theirs, 2)
        tensor.write(np.full(count, 3, "f4"))
        assert (library.numpy(theirs) == 3).all()
        library.fill_late(theirs, 4)
        del theirs
    assert (tensor.numpy() == 4).all()


def test_memory_is_not_reused_under_the_consumers_work(gpu, library, take, their_stream):
    with their_stream():
        library.fill_late(take(gpu.zeros(1000, "f4")), 1)
    successor = gpu.zeros(1000, "f4")
    successor.numpy()
    library.finish()
    assert not successor.numpy().any()


def test_a_full_pool_waits_for_the_consumers_work(gpu, library, take):
    gpu.pool.limit = 12 << 20
    library.fill_late(take(gpu.empty(8 << 20, "u1")), 1)
    assert gpu.zeros(8 << 20, "u1")[-1].numpy() == 0


def test_an_export_outlives_free_and_close(gpu, library, take):
    tensor = gpu.put(VALUES)
    theirs = take(tensor)
    tensor.free()
    gpu.close()
    assert_same(library.numpy(theirs), VALUES)
    library.fill_late(theirs, 1)  # the memory must not go before this has run


def test_an_import_shares_memory_and_follows_the_producer(gpu, library, offer, their_stream):
    theirs = library.array(VALUES)
    with their_stream():
        library.fill_late(theirs, 1)
        tensor = gpu.from_dlpack(offer(theirs[1:]))
        assert tensor.native == library.address(theirs) + 16
        assert_same(tensor.numpy(), np.ones((2, 4), "f4"))
    with their_stream():
        library.fill_late(theirs, 2)
        tensor[0].fill(3)
        assert library.numpy(theirs)[:, 0].tolist() == [2, 3, 2]


def test_put_and_write_copy_on_the_device(gpu, library, offer, their_stream):
    theirs, target = library.array(VALUES), gpu.empty((3, 4), "f4")
    with their_stream(), hook_calls("copy") as copies:
        library.fill_late(theirs, 1)
        tree = gpu.put({"a": offer(theirs), "tied": offer(theirs)})
        target.write(offer(theirs))
        library.fill_late(theirs, 2)
    library.finish()
    assert (len(copies), gpu.pool.peak) == (2, 512)  # so nothing was staged
    assert tree["a"] is tree["tied"]
    assert (tree["a"].numpy() == 1).all()
    assert (target.numpy() == 1).all()


def test_an_array_with_gaps_cannot_be_shared_but_can_be_put(gpu, library):
    theirs = library.array(VALUES)[:, ::2]
    with pytest.raises(BufferError, match="gaps"):
        gpu.from_dlpack(theirs)
    assert_same(gpu.put(theirs).numpy(), VALUES[:, ::2])


def test_a_tensor_takes_an_overlapping_part_of_its_own_export(gpu, library):
    tensor = gpu.put(np.arange(1000, dtype="f4"))
    tensor[1:].write(library.from_dlpack(tensor)[:-1])
    assert tensor.numpy().tolist() == [0, *range(999)]


def test_numpy_gets_a_copy_only_if_it_asks_for_the_host(gpu):
    tensor = gpu.put(VALUES)
    assert_same(np.from_dlpack(tensor, device="cpu"), VALUES)
    with pytest.raises(BufferError, match="device"):
        np.from_dlpack(tensor, device="cpu", copy=False)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(tensor)


def test_only_memory_on_the_gpu_has_the_array_interface(gpu):
    lacking = [gpu.empty(2, "f4", "host"), gpu.empty(2, "f4", "storage"), gpu.empty(2, "bfloat16")]
    assert not any(hasattr(tensor, "__cuda_array_interface__") for tensor in lacking)
    assert gpu.empty((0, 3), "f4").__cuda_array_interface__["data"] == (0, False)


@pytest.mark.cuda
def test_torch_exchanges_bfloat16_and_parameters(request):
    torch = pytest.importorskip("torch")
    with hal.open(prepare(request, "cuda")) as gpu:
        weights = torch.nn.Linear(4, 3, device="cuda", dtype=torch.bfloat16).weight
        assert torch.equal(torch.from_dlpack(gpu.put(weights)), weights)


def test_work_that_a_callback_queues_is_waited_for(gpu, library, take):
    tensor, stream = gpu.zeros(4, "f4"), gpu.stream()
    theirs = take(tensor)
    stream.callback(lambda: (time.sleep(0.05), library.fill_late(theirs, 1)))
    assert tensor.numpy(stream=stream).all()


def test_put_swaps_tensors_through_their_exports(gpu, library):
    a, b = gpu.put([np.zeros(20_000, "f4"), np.ones(20_000, "f4")])
    gpu.put([library.from_dlpack(b), library.from_dlpack(a)], out=[a, b])
    assert (set(a.numpy()), set(b.numpy())) == ({1}, {0})


def test_an_array_that_cannot_be_put_at_all_says_why(gpu, library):
    with pytest.raises(TypeError, match=r"tree\['x'\] has no DLPack.*gaps"):
        gpu.put({"x": library.interface_only(library.array(VALUES)[:, ::2])})


def test_native_work_is_ordered_as_a_launch_on_its_tensors_is(gpu, library):
    stream, tensor, before = gpu.stream(), gpu.put(VALUES), gpu.empty((3, 4), "f4")
    theirs = library.at(tensor[1:].native, VALUES[1:])
    with library.on_stream(stream.native):
        for value in range(20):
            tensor.fill(-value, stream=gpu.stream())
            before.copy_from(tensor, stream=gpu.stream())
            stream.launch_native(lambda v=value: library.fill_late(theirs, v), writes=tensor[1:])
            assert tensor.numpy().tolist() == [[-value] * 4, [value] * 4, [value] * 4]
            assert (before.numpy() == -value).all()


def test_commands_run_on_another_librarys_stream_in_order_with_its_work(gpu, library, their_stream):
    tensor, copy = gpu.zeros((3, 4), "f4"), gpu.empty((3, 4), "f4")
    theirs = library.at(tensor.native, VALUES)
    with their_stream():
        stream = gpu.stream(native=library.stream())
        stream.barrier(tensor)
        for value in range(10):
            library.fill_late(theirs, value)
            copy.copy_from(tensor, stream=stream)
            assert (copy.numpy() == value).all()
        library.fill_late(theirs, 10)
        stream.synchronize()
        assert (tensor.numpy() == 10).all()
        del stream
        gpu.pool.trim()
        library.fill_late(theirs, 11)  # its stream has not been destroyed
        assert (library.numpy(theirs) == 11).all()


@pytest.mark.parametrize(
    ("native", "error", "message"),
    [
        ("stream", TypeError, "must be a CUDA stream"),
        (-1, TypeError, "must be a CUDA stream"),
        (1 << 64, TypeError, "must be a CUDA stream"),
        (2, ValueError, "per-thread stream"),
        (types.SimpleNamespace(cuda_stream=0, device_index=1), ValueError, "of GPU 1"),
    ],
)
def test_what_is_no_stream_of_this_gpu_is_refused(gpu, native, error, message):
    with pytest.raises(error, match=message):
        gpu.stream(native=native)

"""The cuda backend in situations that only the simulator can arrange."""

import gc
import re
import threading

import numpy as np
import pytest

import hal
from hal.testing import model
from hal.testing.comparing import assert_same
from hal.testing.kernels import Kernels
from hal.testing.watching import hook_calls
from support.cuda_sim.machine import Work
from support.processes import TESTS, wait_until

pytestmark = pytest.mark.cupy
MIB = 1 << 20


@pytest.fixture
def gpu(machine):
    with hal.open("cuda:0") as device:
        yield device
        machine.is_stalled = False


@pytest.fixture
def second(machine):
    with hal.open("cuda:1") as device:
        yield device
        machine.is_stalled = False


@pytest.mark.parametrize("seed", [11, 12, 13])
def test_the_simulator_catches_a_removed_event_wait(machine, gpu, monkeypatch, seed):
    monkeypatch.setattr("plughal_cuda.api.Gpu.wait", lambda self, stream, event: None)
    with pytest.raises(AssertionError, match="differs from NumPy"):
        model.Program(gpu, seed, launches=True, callbacks=False).run(1000)
    machine.finish()  # what the core wrongly believes to be over


def test_a_wait_times_out_and_lets_ctrl_c_in(machine, gpu, assert_ctrl_c_ends):
    stream, tensor = gpu.stream(), gpu.empty(4, "u1")
    machine.is_stalled = True
    tensor.fill(1, stream=stream)
    with pytest.raises(TimeoutError):
        stream.synchronize(0.03)
    assert_ctrl_c_ends(stream.synchronize)
    machine.is_stalled = False
    assert tensor.numpy().all()


def test_ctrl_c_ends_a_wait_for_another_librarys_streams(machine, gpu, assert_ctrl_c_ends):
    tensor = gpu.zeros(4, "u1")
    assert tensor.__cuda_array_interface__
    machine.is_stalled = True
    gpu.zeros(4, "u1")
    assert_ctrl_c_ends(tensor.numpy)


def test_commands_do_not_wait_for_the_gpu(machine, gpu, second):
    tensors = [
        device.empty(8, "u4", kind) for device in (gpu, second) for kind in ("device", "host")
    ]
    machine.is_stalled = True
    tensors[0].fill(7)
    for source, target in ((0, 1), (1, 3), (3, 2), (2, 0)):
        tensors[target].copy_from(tensors[source])
    machine.is_stalled = False
    assert [set(tensor.numpy()) for tensor in tensors] == [{7}] * 4


@pytest.mark.parametrize("can_access", [True, False])
def test_a_copy_between_gpus_is_direct_and_ordered_on_both(machine, gpu, second, can_access):
    machine.can_access_peers = can_access
    source, targets = gpu.empty(1000, "u4"), [second.empty(1000, "u4") for _ in range(8)]
    for value, target in enumerate(targets):
        source.fill(value, stream=gpu.stream())
        target.copy_from(source, stream=second.stream())
    source.free()
    assert not gpu.zeros(1000, "u4").numpy().any()
    gpu.close()
    assert [set(target.numpy()) for target in targets] == [{value} for value in range(8)]
    assert machine.calls.count("memcpyPeerAsync") == 8
    assert machine.peers == ({(1, 0)} if can_access else set())


def test_a_copy_between_gpus_raises_the_sources_failure(gpu, second):
    stream, source = gpu.stream(), gpu.zeros(4, "u1")
    stream.callback(lambda: 1 / 0)
    source.fill(1, stream=stream)
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    with pytest.raises(ZeroDivisionError):
        second.put(source).numpy()


def test_each_threads_current_device_is_left_as_it_was(machine, second):
    def work(current):
        if current is not None:
            machine.runtime.setDevice(current)
        stream, tensor = second.stream(), second.zeros(4, "u4")
        with stream.capture() as capture:
            stream.launch(Kernels(second)["step"], 4, writes=tensor, scalars=[5])
        capture.replay()
        found.append((machine.thread.gpu, tensor.numpy()[0], machine.thread.gpu))

    found = []
    work(None)
    assert machine.contexts == {1}
    (thread := threading.Thread(target=work, args=(0,))).start()
    thread.join()
    assert found == [(None, 5, None), (0, 5, 0)]


def test_another_gpus_array_is_not_borrowed(gpu, second):
    class Holder:
        __cuda_array_interface__ = (tensor := gpu.zeros(4, "f4")).__cuda_array_interface__

    for array in (Holder.tensor, Holder()):
        with pytest.raises(BufferError, match="cuda:1"):
            second.from_dlpack(array)
    del Holder.tensor


def test_a_full_gpu_empties_the_pool_and_tries_again(machine, gpu):
    machine.capacity = 64 * MIB
    gpu.empty(24 * MIB, "u1").fill(1)
    kept = gpu.zeros(48 * MIB, "u1")
    with pytest.raises(hal.OutOfMemoryError, match=f"{24 * MIB:,} bytes.*pool of cuda:0 holds"):
        gpu.empty(24 * MIB, "u1")
    assert kept[-1].numpy() == 0


def program(device):
    stream, tensor = device.stream(), device.put(np.arange(8, dtype="u4"))
    with stream.capture() as capture:
        tensor[:4].fill(1)
        stream.launch(Kernels(device)["step"], 8, writes=tensor, scalars=[1])
    capture.replay()
    return tensor.numpy().tolist()


CREATORS = [
    *("malloc", "hostAlloc", "streamCreateWithFlags", "eventCreateWithFlags", "moduleLoadData"),
    *("moduleGetFunction", "streamBeginCapture", "launchKernel", "graphInstantiate", "graphLaunch"),
]


@pytest.mark.parametrize("function", CREATORS)
def test_any_call_may_run_out_of_memory_and_leaks_nothing(machine, gpu, function):
    machine.fail_next(function, 2, times=100)
    with pytest.raises(hal.OutOfMemoryError, match="cuda:0"):
        program(gpu)
    machine.stop_failing()
    assert program(gpu) == [4, 4, 4, 4, 13, 16, 19, 22]


@pytest.mark.parametrize("fills_after", [0, 1])
def test_a_capture_that_another_library_ruins_is_ended_and_explained(machine, gpu, fills_after):
    stream, tensor, streams = gpu.stream(), gpu.zeros(4, "u4"), []

    class Intruder:
        @hal.plugin.hookimpl(wrapper=True)
        def hal_fill(self, stream):
            result = yield
            streams.append(machine.handles[stream.value])
            machine.runtime.setDevice(0)
            with pytest.raises(machine.runtime.CUDARuntimeError, match="900"):
                machine.runtime.deviceSynchronize()
            return result

    remedy = pytest.raises(hal.HalError, match=r"whole GPU.*Capture again")
    with remedy, hal.plugin.wrap(Intruder()), stream.capture():
        for _ in range(1 + fills_after):
            tensor.fill(0)
    assert [each.captured for each in streams] == [None]
    assert program(gpu)[0] == 4


def test_a_driver_library_that_cupy_cannot_load_is_explained(machine, monkeypatch):
    def unloadable():
        raise RuntimeError("CuPy failed to load libcuda.so.1")

    monkeypatch.setattr(machine.driver, "ctxGetCurrent", unloadable)
    with pytest.raises(hal.BackendUnavailableError, match=r"libcuda\.so\.1"):
        hal.open("cuda")


def test_a_kernel_runs_on_the_default_stream(gpu):
    tensor = gpu.zeros(4, "u4")
    gpu.stream(native=0).launch(Kernels(gpu)["step"], 4, writes=tensor, scalars=[5])
    assert set(tensor.numpy()) == {5}


@pytest.mark.parametrize("status", [214, 700, 702, 710, 716, 719, 918])
def test_a_sticky_error_loses_that_gpu_alone(machine, gpu, second, status):
    tensor, stream = gpu.zeros(4, "u1"), gpu.stream()
    tensor.fill(1, stream=stream)
    event = stream.record()
    machine.poison(0, status)
    for use in (lambda: event.done, tensor.numpy, gpu.stream):
        with pytest.raises(hal.DeviceLostError, match=f"cuda:0 has failed.*{status}"):
            use()
    assert program(second)[0] == 4


@pytest.mark.parametrize("first", ["write", "empty", "kernel", "stream"])
def test_whichever_call_meets_a_sticky_error_raises_it(machine, gpu, first):
    tensor = gpu.put(np.zeros(4, "u1"))
    machine.poison(0)
    uses = {
        "write": lambda: tensor.write(np.ones(4, "u1")),
        "empty": lambda: gpu.empty(100 * MIB, "u1"),
        "kernel": lambda: Kernels(gpu)["step"],
        "stream": gpu.stream,
    }
    for use in (uses[first], tensor.numpy):
        with pytest.raises(hal.DeviceLostError):
            use()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"driver_version": 0}, "No NVIDIA driver.*--gpus all"),
        ({"driver_version": 12040}, "built for CUDA 13.*only 12.4. Update the driver, or.*cuda12"),
        ({"driver_version": 11080}, r"only 11.8. Update the driver\.$"),
        ({"gpu_count": 0}, "finds no GPU.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_reason_not_to_start_has_its_remedy(machine, settings, message):
    vars(machine).update(settings)
    with pytest.raises(hal.BackendUnavailableError, match=message):
        hal.open("cuda")
    assert "cuda" not in [info.backend for info in hal.devices()]


@pytest.mark.parametrize(("status", "message"), [(803, "Reboot"), (3, "forked"), (34, "stub")])
def test_a_driver_that_will_not_start_is_explained(machine, status, message):
    machine.fail_next("getDeviceCount", status)
    with pytest.raises(hal.BackendUnavailableError, match=message):
        hal.open("cuda")


def test_a_gpu_that_is_too_old_for_the_compiler_is_explained(machine):
    machine.architecture = 35
    with hal.open("cuda") as device, pytest.raises(hal.BackendUnavailableError, match="sm_35"):
        Kernels(device)["step"]


@pytest.mark.parametrize("can_register", [True, False])
def test_a_bundle_is_pinned_while_attached_or_else_staged(machine, gpu, can_register):
    machine.can_register_read_only = can_register
    expected = [np.full(MIB, index, "u1") for index in range(8)]
    with hal.publish("weights", expected):
        arrays = hal.attach("weights")
    for _ in range(2):
        assert_same(gpu.get(gpu.put(arrays)), expected)
    assert machine.calls.count("hostRegister") == 1
    assert any(each.kind == "registered" for each in machine.memory.regions()) == can_register
    del arrays
    gc.collect()
    assert not any(each.kind == "registered" for each in machine.memory.regions())
    assert not hal.bundles()


@pytest.mark.parametrize("can_register", [True, False])
def test_the_benchmark_says_which_route_an_upload_took(machine, gpu, monkeypatch, can_register):
    monkeypatch.syspath_prepend(TESTS.parent)
    from benchmarks.cuda import route_of

    machine.can_register_read_only = can_register
    with hal.publish("weights", array := np.ones(MIB, "u1")):
        route = route_of(gpu, hal.attach("weights"))
    assert re.fullmatch("pinned where it lies" if can_register else r"staged .*801\.\)", route)
    assert route_of(gpu, array) == route_of(gpu, [array[:9]]) == "staged through pinned memory"


def test_events_are_reused(machine, gpu):
    tensor = gpu.empty(4, "u1")
    with hook_calls("record") as records:
        for value in range(100):
            tensor.fill(value)
            assert tensor.numpy()[0] == value
    assert machine.calls.count("eventCreateWithFlags") < 5 < 100 <= len(records)


def queue_on_the_default_stream(machine, action):
    machine.submit(machine.legacy[0], Work(action))


@pytest.mark.parametrize("how", ["fill", "write"])
def test_a_pinned_export_is_not_overwritten_under_another_librarys_upload(machine, gpu, how):
    tensor, uploaded = gpu.zeros(4, "u1", "host"), []
    array = np.from_dlpack(tensor)
    queue_on_the_default_stream(machine, lambda: uploaded.append(array.sum()))
    getattr(tensor, how)(1 if how == "fill" else np.ones(4, "u1"))
    machine.finish()
    assert uploaded == [0]


def test_a_wait_for_another_library_that_fails_is_tried_again(machine, gpu):
    tensor = gpu.zeros(1000, "u1")
    capsule = tensor.__dlpack__()
    machine.fail_next("eventRecord", 900, times=1000)
    del capsule, tensor
    assert gpu.pool.in_use
    machine.stop_failing()
    wait_until(lambda: not gpu.pool.in_use)


def test_a_steady_loop_of_large_uploads_pins_no_more_memory(machine, gpu):
    arrays = [np.zeros(48 * MIB, "u1") for _ in range(3)]
    for turn in range(4):
        if turn == 2:
            machine.calls.clear()
        gpu.put(arrays)
    assert "hostAlloc" not in machine.calls


@pytest.mark.in_kernels
def test_many_small_regions_take_few_calls(machine, gpu):
    arrays = [np.full(1000 + index % 3, index, "u2") for index in range(300)]
    tensors = gpu.allocate([hal.TensorSpec.of(array) for array in arrays])
    gpu.put(arrays[::-1], out=tensors[::-1])  # so that no two regions can be joined
    assert (machine.calls.count("memcpyAsync"), machine.calls.count("launchKernel")) == (0, 3)
    assert_same(gpu.get(tensors), arrays)
    machine.calls.clear()
    gpu.put(arrays := [array + 1 for array in arrays], out=tensors)
    assert (machine.calls.count("memcpyAsync"), machine.calls.count("launchKernel")) == (1, 0)
    assert_same(gpu.get(tensors), arrays)

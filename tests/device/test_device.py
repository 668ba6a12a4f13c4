"""What the core does for any backend, seen from inside a simulated one. See also the suite."""

import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.comparing import assert_same
from support.processes import forked, wait_until

GRID = np.arange(12, dtype=np.int32).reshape(3, 4)


def test_an_event_orders_unrelated_work(lazy):
    device, _ = lazy
    first, second, tensor = device.stream(), device.stream(), device.empty(4, "u1", kind="host")
    tensor.fill(5, stream=first)
    second.wait(first.record())
    memory = inner_of(tensor).storage.block.memory.view[:4]
    assert set(memory) != {5}
    second.synchronize()
    assert set(memory) == {5}


def test_a_wait_can_time_out_and_be_repeated(lazy):
    device, backend = lazy
    stream = device.stream()
    tensor = device.zeros(4, "u1", stream=stream)
    backend.stalled = True
    with pytest.raises(TimeoutError, match="lazy:0"):
        stream.synchronize(timeout=0.01)
    backend.stalled = False
    stream.record().synchronize()
    assert not tensor.numpy().any()


def test_dropped_tensors_streams_and_devices_are_released(lazy):
    device, backend = lazy
    stream = device.stream()
    device.get(device.put([GRID, np.ones(100_000)], stream=stream))
    del stream
    device.pool.trim()
    assert (len(backend.memory), len(backend.streams)) == (0, 1)

    other = hal.open("lazy:1")
    other_backend = inner_of(other).hooks.owner
    tensor = other.put(GRID)
    del other
    assert_same(tensor.numpy(), GRID)
    del tensor
    gc.collect()
    wait_until(lambda: other_backend.closed)


def test_a_full_device_waits_for_pending_frees_before_it_gives_up(lazy):
    device, backend = lazy
    backend.capacity = 1024
    device.zeros(800, "u1").free()
    kept = device.empty(800, "u1")
    with pytest.raises(hal.OutOfMemoryError):
        device.empty(800, "u1")
    kept.fill(1)


def test_a_structured_scalar_does_not_follow_its_source(device):
    records = np.ones(1, "i4,f4")
    tree = device.put([records[0]])
    records[0] = 0
    assert tree[0].tolist() == (1, 1.0)


def test_one_small_leaf_does_not_keep_a_whole_tree_alive(lazy):
    device, _ = lazy
    kept = device.put([np.ones(6000) for _ in range(200)])[100]
    device.get(device.zeros(1, "u1"))
    assert device.pool.in_use <= 1 << 20
    assert kept.numpy().sum() == 6000


def test_a_thread_that_waits_on_the_device_holds_up_no_other(lazy):
    device, backend = lazy
    tensor, backend.stalled = device.zeros(4, "u1"), True
    reader = threading.Thread(target=tensor.numpy)
    reader.start()
    wait_until(lambda: len(backend.memory) == 2)  # its staging buffer
    device.stream().synchronize(timeout=30)
    assert reader.is_alive()
    backend.stalled = False
    reader.join()


def test_closing_in_the_middle_of_a_command_as_a_signal_handler_might(lazy):
    device, backend = lazy

    class Handler:
        @hal.plugin.hookimpl
        def hal_fill(self):
            device.close()

    with hal.plugin.wrap(Handler()):
        tensor = device.zeros(4, "u1")
    assert tensor.freed
    device.close()
    assert backend.closed


def test_a_child_forked_during_another_threads_command_can_use_the_host_device():
    inside, release = threading.Event(), threading.Event()

    class Slow:
        @hal.plugin.hookimpl
        def hal_fill(self):
            inside.set()
            release.wait()

    with hal.open("shm") as device, hal.plugin.wrap(Slow()):
        tensor = device.put(GRID)
        thread = threading.Thread(target=device.zeros, args=(4, "u1"))
        thread.start()
        inside.wait()
        with forked(lambda: assert_same(tensor.numpy(), GRID)):
            release.set()
        thread.join()


def test_a_device_that_is_dropped_with_work_queued_finishes_it_and_closes(lazy):
    device, ran = hal.open("lazy:1"), []
    backend = inner_of(device).hooks.owner
    device.stream().launch(device.kernel(python=lambda: ran.append(1)), 1)
    del device
    wait_until(lambda: backend.closed)
    assert ran == [1]


def test_an_export_delays_the_backends_close_until_it_is_gone(lazy):
    device, backend = lazy
    array, other = np.from_dlpack(device.zeros(4, "u1", "host")), device.zeros(4, "u1")
    device.close()
    assert (other.freed, backend.closed, len(backend.memory)) == (True, False, 1)
    del array
    assert backend.closed


def test_unmapped_memory_is_not_exported(lazy):
    with pytest.raises(BufferError, match="kind 'host'"):
        np.from_dlpack(lazy[0].zeros(4, "u1"))


def test_a_lost_device_says_so_from_then_on_and_still_closes(lazy):
    device, backend = lazy
    stream, mapped = device.stream(), device.empty(4, "u1", "host")
    device.zeros(4, "u1", stream=stream)
    backend.lost = True
    for attempt in (stream.synchronize, mapped.numpy, device.stream, lambda: device.put(GRID)):
        with pytest.raises(hal.DeviceLostError, match="lazy device is lost"):
            attempt()
    device.close()
    assert backend.closed


def test_a_failure_is_traced_through_thousands_of_streams(lazy):
    device, _ = lazy
    tensors, streams = [device.empty(1, "u1") for _ in range(2)], [device.stream()]
    streams[0].launch(device.kernel(python=lambda _: 1 / 0), 1, writes=tensors[0])
    for index in range(sys.getrecursionlimit()):
        streams.append(device.stream())
        tensors[~index % 2].copy_from(tensors[index % 2], stream=streams[-1])
    with pytest.raises(hal.KernelError):
        streams[-1].synchronize()


def test_a_binding_over_the_devices_limit_is_refused(lazy):
    device, _ = lazy
    with pytest.raises(ValueError, match=r"reads\[0\] has 33,554,433 bytes.*33,554,432.*slices"):
        device.stream().launch(device.kernel(python=len), 1, reads=device.empty(2**25 + 1, "u1"))


def test_a_forked_child_leaves_a_drivers_device_alone(lazy):
    device, backend = lazy
    tensor = device.put(GRID)

    def child():
        with pytest.raises(hal.ClosedError, match="forked"):
            tensor.numpy()
        device.close()
        assert not backend.closed

    with forked(child):
        assert_same(tensor.numpy(), GRID)


@pytest.mark.parametrize(
    ("setting", "value", "error"),
    [("limit", -1, ValueError), ("limit", 1e9, TypeError), ("cache_limit", None, TypeError)],
)
def test_a_bad_pool_setting_is_refused(lazy, setting, value, error):
    with pytest.raises(error, match=setting):
        setattr(lazy[0].pool, setting, value)


def test_a_backend_may_choose_the_order_that_a_spec_leaves_open(install_backend):
    source = """
from support.lazy_backend import LazyBackend
from hal.plugin import hookimpl
class Plugin(LazyBackend):
    @hookimpl
    def hal_layout(self, shape, dtype):
        return (1, 0) if len(shape) == 2 else None
"""
    install_backend("columns", source=source)
    with hal.open("columns") as device:
        tensors = [*device.put([GRID, GRID[0]]), device.put(GRID, keep_order=True)]
        assert [tensor.spec.order for tensor in tensors] == [(1, 0), (0,), (0, 1)]
        assert device.transfers.get_bytes(tensors[0]) == GRID.tobytes("F")
        assert_same(device.get(tensors), [GRID, GRID[0], GRID])


def test_a_device_without_addresses_says_that_it_has_no_index_tables(lazy):
    tensor = lazy[0].zeros(4, "u1")
    inner_of(tensor).storage.block.memory.address = None
    with pytest.raises(ValueError, match="no index tables"):
        lazy[0].transfers.index_table([tensor])


@pytest.mark.parametrize("command", ["fill", "write"])
def test_a_stream_that_is_never_waited_for_does_not_queue_without_end(lazy, command):
    device, backend = lazy
    tensor = device.empty(4, "u4")
    for _ in range(10_000):
        if command == "fill":
            tensor.fill(0)
        else:
            tensor.write(np.zeros(4, "u4"))
    assert sum(len(stream.pending) for stream in backend.streams) <= 8192


def test_shm_borrows_an_array_and_keeps_it_alive():
    array = np.arange(12, dtype="f4").reshape(3, 4)
    alive = weakref.ref(array.base)
    with hal.open("shm") as device:
        tensor = device.from_dlpack(array[1:])
        device.stream().launch(
            device.kernel(python=lambda t: t.fill(time.sleep(0.02) or 7)), 1, writes=tensor
        )
        assert array[:, 0].tolist() == [0, 7, 7]
        del array
        assert alive() is not None
        tensor.free()
        assert alive() is None


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (np.zeros(4)[::2], BufferError, "gaps"),
        (np.zeros(4)[::-1], BufferError, "backwards"),
        (np.frombuffer(bytes(8)), BufferError, "read-only"),
        (np.zeros(4, "S3"), BufferError, "DLPack"),
        ([1.0], TypeError, "list has no DLPack"),
    ],
)
def test_what_no_tensor_can_share_is_refused(array, error, message):
    with hal.open("shm") as device, pytest.raises(error, match=message):
        device.from_dlpack(array)


def test_a_backend_that_cannot_borrow_says_so(lazy):
    with pytest.raises(BufferError, match=r"lazy:0 cannot use.*put\(\)"):
        lazy[0].from_dlpack(np.zeros(4))

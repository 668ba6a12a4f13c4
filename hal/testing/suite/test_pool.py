"""The memory pool."""

import contextlib
import time

import numpy as np
import pytest

import hal
from hal.plugin import hookimpl

MIB = 1 << 20


@contextlib.contextmanager
def allocations(capacity=1 << 60):
    """Collect the sizes of the backend's live allocations, and refuse more than `capacity`."""
    live = {}

    class Watcher:
        @hookimpl(wrapper=True)
        def hal_alloc(self, nbytes, exportable):
            if exportable:  # not the pool's, but for the calls to an isolated device
                return (yield)
            if sum(live.values()) + nbytes > capacity:
                raise hal.OutOfMemoryError("The device is full.")
            memory = yield
            live[id(memory)] = nbytes
            return memory

        @hookimpl(wrapper=True)
        def hal_free(self, memory):
            live.pop(id(memory), None)  # it may be another device's, which is being collected
            return (yield)

    with hal.plugin.wrap(Watcher()):
        yield live.values()


def test_the_pool_reports_what_is_in_use_cached_and_at_peak(device):
    pool = device.pool
    with allocations() as sizes:
        tensors = [device.empty(size, "u1") for size in (1, 1000, 5 * MIB)]
        total = 256 + 1024 + 5 * MIB
        assert (pool.in_use, pool.cached, pool.peak) == (total, sum(sizes) - total, total)
        tensors.clear()
        assert (pool.in_use, pool.cached, pool.peak) == (0, sum(sizes), total)
        assert pool.cached >= total
        pool.trim()
        assert (pool.cached, sum(sizes)) == (0, 0)


def test_many_tensors_share_few_allocations_which_are_reused(device):
    with allocations() as sizes:
        for size in (100, 4000, 900):
            tensors = [device.empty(size, "u1") for _ in range(5000)]
            assert len(sizes) <= 12
            tensors.clear()
        assert sum(sizes) <= 24 * MIB


def test_a_large_tensor_is_not_rounded_up_nor_kept_past_the_cache_limit(device):
    device.pool.cache_limit = 128 * MIB  # a large GPU's is more
    with allocations() as sizes:
        tensor = device.empty(129 * MIB, "u1", "host")
        assert sum(sizes) == 129 * MIB
        tensor.free()
        assert not sizes
        tensors = [device.empty(4 * MIB, "u1") for _ in range(4)]
        device.pool.cache_limit = 9 * MIB
        tensors.clear()
        assert sum(sizes) == 8 * MIB


def test_the_limit_is_kept_and_the_device_goes_on(device):
    device.pool.limit = 3 * MIB
    tensors = [device.empty(MIB, "u1") for _ in range(3)]
    with pytest.raises(hal.OutOfMemoryError, match=r"limit of 3,145,728.*3,145,728 are in use"):
        device.empty(1, "u1")
    tensors.clear()
    assert not device.zeros(MIB, "u1").numpy().any()


def test_a_full_device_empties_the_pool_and_waits_for_frees_before_it_gives_up(device):
    with allocations(capacity=10 * MIB):
        device.empty(4 * MIB, "u1", "host").free()
        device.zeros(5 * MIB, "u1").free()
        kept = device.empty(9 * MIB, "u1")
        with pytest.raises(hal.OutOfMemoryError, match="device is full"):
            device.empty(2 * MIB, "u1")
        kept.fill(1)
        assert set(kept[:1000].numpy()) == {1}


def test_freeing_does_not_block_and_the_memory_is_reused_only_afterwards(device, hold):
    stream, source, target = (
        device.stream(),
        device.put(np.arange(999)),
        device.empty(999, np.int64),
    )
    release = hold(stream)
    target.copy_from(source, stream=stream)
    source.free()
    successor = device.zeros(999, np.int64)
    assert not successor.numpy().any()
    assert device.pool.in_use == 3 * 8192
    release()
    assert target.numpy().tolist() == list(range(999))
    stream.synchronize()
    assert device.pool.in_use == 2 * 8192


def test_a_full_pool_waits_for_freed_tensors_that_callbacks_hold_up(device):
    device.pool.limit, stream = 4 * MIB, device.stream()
    for _ in range(12):
        stream.callback(lambda: time.sleep(0.005))
        device.zeros(MIB, "u1", stream=stream).free()
    assert device.pool.peak <= 4 * MIB


def test_a_full_pool_collects_tensors_that_only_a_cycle_holds(device):
    device.pool.limit = MIB
    cycle = [device.empty(MIB, "u1")]
    cycle.append(cycle)
    del cycle
    assert device.empty(MIB, "u1").nbytes == MIB


def test_a_small_limit_has_room_for_every_kind(device):
    device.pool.limit = MIB
    tensors = [device.zeros(4, "u1", kind) for kind in ("device", "host", "storage")]
    assert not tensors[0].numpy().any()


@pytest.mark.parametrize("count", [1, 2])
def test_temporaries_in_a_loop_with_no_wait_take_a_bounded_amount_of_memory(device, count):
    streams, x = [device.stream() for _ in range(count)], device.put(np.ones(8 * MIB, "u1"))
    with allocations() as sizes:
        most = 0
        for step in range(60):
            y = device.empty(x.shape, x.dtype)
            y.copy_from(x, stream=streams[step % count])
            x, most = y, max(most, sum(sizes))
    assert most <= device.pool.cache_limit
    assert x.numpy().all()


@pytest.mark.parametrize("cause", ["get_async", "callback"])
def test_so_do_those_of_work_that_is_held_back_on_the_host(device, cause):
    stream, x = device.stream(), device.put(np.ones(8 * MIB, "u1"))
    if cause == "callback":
        stream.callback(lambda: time.sleep(0.2))
    else:
        device.get_async(x, stream=stream)
        x.fill(1, stream=stream)
    for _ in range(80):
        y = device.empty(x.shape, x.dtype)
        y.copy_from(x, stream=stream)
        x = y
    assert x.numpy().all()
    assert device.pool.peak <= 3 * device.pool.cache_limit


def test_staging_takes_a_bounded_amount_of_memory(device):
    array = np.ones(64 * MIB, "u1")
    tensor = device.put(array)
    for _ in range(50):
        tensor[:MIB].write(array[:MIB])
    assert tensor.numpy().all()
    assert device.pool.peak <= (64 + 24) * MIB

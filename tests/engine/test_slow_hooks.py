"""A compile or an allocation that takes long, and what other threads can do meanwhile."""

import concurrent.futures
import os
import time

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.plugin import hookimpl
from support.processes import TESTS

PATIENCE = 60
MIB = 1 << 20
#: Its slow hooks leave a file, and then wait for another. `mark` says whether they are concurrent.
SOURCE = """
import os, pathlib, time
from hal.plugin import concurrent, hookimpl
from support.processes import TESTS
from support.lazy_backend import LazyBackend

def dawdle():
    folder = pathlib.Path(os.environ["GATE"])
    (folder / "entered").touch()
    while not (folder / "open").exists():
        time.sleep(0.002)

class Plugin(LazyBackend):
    name = "slow"

    @hookimpl
    {mark}
    def hal_kernel(self, program):
        dawdle()
        return super().hal_kernel(program)

    @hookimpl
    {mark}
    def hal_alloc(self, nbytes, kind, exportable):
        if nbytes >= 32 << 20:
            dawdle()
        return super().hal_alloc(nbytes, kind, exportable)
"""
SLOW = {
    "a compile": lambda device: device.kernel(python=print),
    "an allocation": lambda device: device.empty(32 * MIB, "u1"),
}
each_slow = pytest.mark.parametrize("slow", SLOW.values(), ids=SLOW)


class Gate(concurrent.futures.ThreadPoolExecutor):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def enter(self, slow, device):
        """Return a future for the slow work, once that is inside its hook."""
        future, deadline = self.submit(slow, device), time.monotonic() + PATIENCE
        while not (self.folder / "entered").exists():
            assert time.monotonic() < deadline
            time.sleep(0.002)
        return future

    def open(self):
        (self.folder / "open").touch()


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(tmp_path))
    with Gate(tmp_path) as gate:
        yield gate
        gate.open()


@pytest.fixture
def open_slow(install_backend, monkeypatch, gate):
    devices = []

    def open_device(is_concurrent, **options):
        install_backend("slow", source=SOURCE.format(mark="@concurrent" * is_concurrent))
        monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
        devices.append(hal.open("slow", **options))
        return devices[-1]

    yield open_device
    gate.open()
    for device in devices:
        device.close()


def fill_and_read(tensor):
    tensor.fill(7)
    return tensor.numpy().tolist()


@each_slow
@pytest.mark.parametrize("isolated", [False, pytest.param(True, marks=pytest.mark.isolated)])
def test_other_threads_go_on_beside_a_concurrent_hook(open_slow, gate, slow, isolated):
    device = open_slow(True, isolated=isolated)
    tensor, future = device.empty(2, "u4"), gate.enter(slow, device)
    assert gate.submit(fill_and_read, tensor).result(PATIENCE) == [7, 7]
    assert not future.done()
    gate.open()
    assert future.result(PATIENCE) is not None


class Wrapper:
    @hookimpl(wrapper=True)
    def hal_kernel(self):
        return (yield)

    @hookimpl(wrapper=True)
    def hal_alloc(self):
        return (yield)


@each_slow
@pytest.mark.parametrize("is_concurrent", [False, True], ids=["a backend", "a wrapper"])
def test_the_hooks_of_a_plugin_without_the_mark_run_one_at_a_time(
    open_slow, gate, slow, is_concurrent
):
    device = open_slow(is_concurrent)
    tensor = device.empty(2, "u4")
    with hal.plugin.wrap(Wrapper() if is_concurrent else object()):
        future, filled = gate.enter(slow, device), gate.submit(tensor.fill, 7)
        assert concurrent.futures.wait([filled], 0.1).not_done
        gate.open()
        assert future.result(PATIENCE) is not None
        filled.result(PATIENCE)
    assert tensor.numpy().tolist() == [7, 7]


@each_slow
def test_a_device_that_is_closed_during_a_hook_outlasts_it_and_leaks_nothing(open_slow, gate, slow):
    device = open_slow(True)
    backend, future = inner_of(device).hooks.owner, gate.enter(slow, device)
    closing = gate.submit(device.close)
    while not inner_of(device).closed:
        time.sleep(0.002)
    assert concurrent.futures.wait([closing], 0.1).not_done
    assert not backend.closed
    gate.open()
    with pytest.raises(hal.ClosedError):
        future.result(PATIENCE)
    closing.result(PATIENCE)
    assert backend.closed  # which checks that all has been freed


@each_slow
@pytest.mark.isolated
def test_closing_with_a_timeout_kills_a_device_that_hangs_in_a_hook(open_slow, gate, slow):
    device = open_slow(True, isolated=True)
    future = gate.enter(slow, device)
    device.close(timeout=0.1)
    with pytest.raises(hal.DeviceLostError):
        future.result(PATIENCE)


def test_other_threads_cannot_take_the_room_that_a_full_pool_has_made(lazy, gate):
    device, intruders = lazy[0], []

    class Intruder:
        @hookimpl(wrapper=True)
        @hal.plugin.concurrent
        def hal_alloc(self, nbytes):
            if nbytes == 8 * MIB:
                intruders.append(gate.submit(lambda: device.empty(5 * MIB, "u1").free()))
                concurrent.futures.wait(intruders, 0.1)
            return (yield)

    device.empty(5 * MIB, "u1", "host").free()
    device.pool.limit = 12 * MIB
    with hal.plugin.wrap(Intruder()):
        device.empty(8 * MIB, "u1").free()
        assert [each.exception(PATIENCE) for each in intruders] == [None]


def test_a_small_allocation_does_not_wait_for_a_large_dropped_tensor(lazy, monkeypatch):
    device, backend = lazy
    monkeypatch.setattr("hal.engine.memory._PATIENCE_SECONDS", 1000)
    backend.stalled = True
    try:
        device.zeros(100 * MIB, "u1").free()
        assert device.empty(16, "u1", "host").nbytes == 16
    finally:
        backend.stalled = False


def test_temporaries_of_work_that_waits_for_the_caller_do_not_hold_it_up(lazy, monkeypatch):
    device, backend = lazy
    monkeypatch.setattr("hal.engine.memory._PATIENCE_SECONDS", 0.01)
    x = device.put(np.ones(8 * MIB, "u1"))
    backend.stalled = True
    for _ in range(30):
        y = device.empty(x.shape, x.dtype)
        y.copy_from(x)
        x = y
    backend.stalled = False
    assert x.numpy().all()
    assert device.pool.peak > device.pool.cache_limit

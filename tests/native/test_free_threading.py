"""Threads that share our objects. These hold on every build, and bite hardest with no GIL."""

import _thread
import asyncio
import mmap
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from hal._facade import inner_of
from hal._native import Envelope, Words
from hal._threads import FREE_THREADED
from hal.engine.blocks import Span
from hal.ipc.client.driver import Driver
from hal.ipc.wire import dials
from hal.ipc.wire.board import Board, Terms
from hal.plugin.discovery import host_hooks
from hal.tree.messages import Interpreter, pack
from support.processes import holdings, run_python, wait_for_holdings, wait_until
from support.service import Service

pytestmark = pytest.mark.quick
THREADS = 4


def together(work, count=THREADS):
    """Run `work(index)` on so many threads at once, and return the results."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def meanwhile(change, work):
    """Run `work`, while another thread repeats `change`."""
    is_done = threading.Event()

    def run(index):
        try:
            while index and not is_done.is_set():
                change()
            if not index:
                work()
        finally:
            is_done.set()

    together(run, 2)


class Mixed(Service):
    def count(self, stop):
        yield from range(stop)

    async def later(self, value):
        await asyncio.sleep(0)
        return value

    @hal.batched(max_size=4, wait=0.001)
    def doubled(self, values):
        return [2 * value for value in values]


@pytest.fixture
def shm():
    with hal.open("shm") as device:
        yield device


@pytest.mark.skipif(not FREE_THREADED, reason="this build of Python has a GIL")
def test_the_gil_stays_off_and_the_core_is_in_use(monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    code = """
        from support.service import Service
        for name in hal.__all__:
            getattr(hal, name)
        state = "hal.compiled, __import__('sys')._is_gil_enabled()"
        with hal.open("shm") as device, hal.spawn(Service) as worker:
            worker.call("echo", device.put(np.arange(3)))
            print(eval(state), worker.call("evaluate", state))
    """
    assert run_python(code) == f"({hal.compiled}, False) ({hal.compiled}, False)\n"


# The parts


def test_no_addition_to_a_word_is_lost():
    words = Words(np.zeros(16, np.uint8))

    def add(_):
        for _ in range(20_000):
            words.add(0, 1)
            words.total(0, 2)

    together(add)
    assert words.get(0) == THREADS * 20_000


def test_words_may_be_read_while_they_move():
    def fresh():
        (words := np.frombuffer(mmap.mmap(-1, 1 << 19)))[:] = 1  # which is unmapped when dropped
        return words.view(np.uint8)

    def read():
        for _ in range(100):
            assert words.total(0, 1 << 16) == 1 << 16

    words = Words(fresh())
    meanwhile(lambda: words.move_to(fresh()), read)


def test_each_method_gets_a_row_of_its_own():
    gauge = Board.private(Terms()).gauges[0]
    each = (dials.ROW_COUNT - 1) // THREADS
    rows = together(lambda index: [gauge.row_of(b"m%d_%d" % (index, n)) for n in range(each)])
    assert len({row for some in rows for row in some}) == THREADS * each


def test_no_pin_on_a_block_is_lost(shm):
    block = inner_of(shm.zeros(16, "u1")).storage.block

    def pin(_):
        for _ in range(10_000):
            Span(block, 0, 1)

    together(pin)
    assert not block.pins
    held = block.whole()
    together(pin)
    assert held.block.pins


def test_a_dict_that_another_thread_changes_is_sent_whole():
    def refill():
        fresh = {number: float(number) for number in range(2000)}
        shared.clear()
        shared.update(fresh)

    def send():
        envelope, interpreter = Envelope(np.zeros(1 << 20, np.uint8)), Interpreter(False)
        for _ in range(300 if hal.compiled else 10):
            envelope.put(pack([shared, shared], "tree"))
            assert all(copy in ({}, whole) for copy in envelope.read(interpreter, None, None))

    whole = {number: float(number) for number in range(2000)}
    shared = whole.copy()
    meanwhile(refill, send)


def test_a_supervisor_that_goes_back_to_sleep_at_once_can_be_roused_again():
    driver = Driver(threading.RLock(), Board.private(Terms()), 0)

    def wake_and_sleep(_):
        driver.is_asleep = True

    driver.is_asleep, driver.wake = True, SimpleNamespace(empty=lambda: True, put=wake_and_sleep)
    driver.rouse()
    assert driver.needs_rousing()


# Devices


def test_threads_share_a_device_and_give_all_its_memory_back(shm):
    def use(index):
        for turn in range(100):
            tree = {"a": np.full(1 + 97 * turn, index), "b": [np.arange(turn), str(turn)]}
            tensors = shm.put(tree) if turn % 4 else shm.put_async(tree).result()
            back = shm.get(tensors) if turn % 3 else shm.get_async(tensors).result()
            assert_array_equal(back["a"], tree["a"])
            assert_array_equal(back["b"][0], tree["b"][0])

    together(use)
    wait_until(lambda: shm.synchronize() or shm.pool.in_use == 0)


@pytest.mark.parametrize("streams", [1, THREADS])
def test_no_write_to_a_shared_tensor_is_lost_or_torn(shm, streams):
    def increment(counts):
        counts += 1

    kernel, counts, calls = shm.kernel(python=increment), shm.zeros(4096, "i8"), []
    queues = [shm.stream() for _ in range(streams)]

    def use(index):
        stream = queues[index % streams]
        for turn in range(100):
            stream.launch(kernel, 1, writes=[counts])
            if turn % 10 == 0:
                stream.callback(lambda: calls.append(None))
                assert np.ptp(counts.numpy(stream=stream)) == 0

    together(use)
    shm.synchronize()
    assert (set(counts.numpy().tolist()), len(calls)) == ({THREADS * 100}, THREADS * 10)


def test_a_tensor_may_be_freed_and_its_device_closed_while_it_is_in_use():
    def use(index):
        try:
            for turn in range(20):
                assert_array_equal(tensor.copy().numpy(), array)
                if (index, turn) == (0, 5):
                    tensor.free()
                elif (index, turn) == (1, 8):
                    device.close()
        except hal.ClosedError:
            pass

    array = np.arange(5000)
    for _ in range(20):
        with hal.open("shm") as device:
            tensor = device.put(array)
            together(use)


def test_threads_lend_one_tensor(shm, spawn):
    worker, tensor = spawn(), shm.zeros(1 << 16, "i8")
    statement = "x.write(x.numpy() + 1)"
    together(lambda _: [worker.call("evaluate", statement, tensor) for _ in range(15)])
    assert set(tensor.numpy().tolist()) == {THREADS * 15}


# Calls


def call_in_every_way(client, index):
    """Make 70 calls."""
    for turn in range(10):
        tree = {"id": (index, turn), "data": np.full(1 + 10_000 * turn, turn)}
        future, items = client.submit("echo", tree), client.submit("count", turn)
        for back in (client.call("echo", tree), future.result()):
            assert back["id"] == tree["id"]
            assert_array_equal(back["data"], tree["data"])
        assert list(items.result()) == list(range(turn))
        assert client.call("later", index) == index
        assert client.call("doubled", turn) == 2 * turn
        unwatched = client.submit("echo", turn)
        wait_until(unwatched.done)
        with pytest.raises(ZeroDivisionError):
            client.call("evaluate", "1 / 0")


def assert_counted(client, calls):
    stats = client.stats()
    assert (stats.calls, stats.errors, stats.running, stats.queued) == (calls, calls // 7, 0, 0)


@pytest.mark.parametrize("replicas", [1, 2])
def test_threads_share_a_worker(replicas):
    hal.spawn(Mixed).close()  # which loads what stays
    before = holdings()
    with hal.spawn(Mixed, replicas=replicas) as worker:
        together(lambda index: call_in_every_way(worker, index))
        assert_counted(worker, THREADS * 70)
    wait_for_holdings(before)


@pytest.mark.parametrize("clients", [1, THREADS])
def test_threads_share_a_server_and_its_clients(clients):
    with hal.Server(Mixed(), "mixed", threads=THREADS).start():
        connections = [hal.connect("mixed") for _ in range(clients)]
        together(lambda index: call_in_every_way(connections[index % clients], index))
        assert_counted(connections[0], THREADS * 70)
        together(lambda index: connections[index % clients].close())


def test_threads_share_an_iterator(spawn):
    items = spawn(Mixed).call("count", 1000)
    assert sorted(n for some in together(lambda _: list(items)) for n in some) == list(range(1000))


@pytest.mark.skipif(not FREE_THREADED, reason="with a GIL, a lock does not spin before it sleeps")
@pytest.mark.timeout(20)
def test_a_ctrl_c_that_does_not_wake_a_wait_still_ends_it(spawn, tmp_path, assert_ctrl_c_ends):
    future = spawn().submit("block", str(tmp_path))
    try:
        assert_ctrl_c_ends(future.result, press=_thread.interrupt_main)  # as if during the spin
    finally:
        (tmp_path / "go").touch()
    future.result()


def test_a_call_that_threads_race_to_cancel_either_runs_or_is_cancelled(spawn):
    worker = spawn()
    futures = [worker.submit("keep", number) for number in range(500)]
    together(lambda index: [future.cancel() for future in futures[::-1][index % 2 :: 3]])
    ran = [number for number, future in enumerate(futures) if not future.cancelled()]
    assert [futures[number].result() for number in ran] == [None] * len(ran)
    assert worker.call("all_kept") == ran


def test_a_reply_that_an_idle_thread_of_ours_has_read_is_freed_once_it_is_dropped(spawn):
    worker = spawn()
    future = worker.submit("full", 10, 1)
    wait_until(future.done)  # so this thread does not read it
    wait_until(lambda: inner_of(worker).dispatcher.drivers[0].is_asleep)
    reference = weakref.ref(future.result())
    del future
    wait_until(lambda: reference() is None)


def test_threads_share_an_executor():
    def use(index):
        futures = [executor.submit(pow, index, turn) for turn in range(100)]
        assert list(executor.map(abs, range(-50, 0))) == list(range(50, 0, -1))
        assert [future.result() for future in futures] == [index**turn for turn in range(100)]

    with hal.Executor(2) as executor:
        together(use)


# Bundles


def test_threads_publish_attach_and_watch_one_name(shm_folder):
    def version(number):
        return {"number": number, "data": np.full(3000, number)}

    def use(index):
        for turn in range(40):
            if index < 2:
                bundles.append(hal.publish("shared", version(100 * index + turn), replace=True))
            for tree in (bundles[0].attach(timeout=30), watch.latest()):
                assert set(tree["data"].tolist()) == {tree["number"]}

    bundles = [hal.publish("shared", version(-1))]
    with hal.watch("shared") as watch:
        together(use)
    together(lambda _: [bundle.close() for bundle in bundles])
    wait_until(lambda: not os.listdir(shm_folder))


def test_a_bundle_that_threads_close_at_once_is_released_once(monkeypatch):
    released = []
    monkeypatch.setattr(host_hooks(), "hal_release", released.append)
    bundles = [hal.Bundle("unpublished", 0, number) for number in range(20_000)]
    together(lambda _: [bundle.close() for bundle in bundles])
    assert sorted(released) == list(range(20_000))

"""The shm backend's side of the messaging hooks."""

import contextlib
import itertools
import math
import os
import threading
import time

import pytest

import hal
from hal.plugin import Descriptor, Export
from plughal_shm import ShmBackend, lanes, system
from support.processes import background_python, state_of, wait_until

pytestmark = pytest.mark.core
shm = ShmBackend()
needs_ring = pytest.mark.skipif(not hal.compiled, reason="only the compiled core has a ring")
on_a_ring = pytest.mark.parametrize("lane", [pytest.param("Ring", marks=needs_ring)], indirect=True)

PEER = """
from plughal_shm import ShmBackend

shm = ShmBackend()
{}
print(type(channel.lane).__name__, flush=True)
{}
"""
LISTEN = """
listener, address = shm.hal_listen(None)
print(address, flush=True)
while (channel := shm.hal_accept(listener, None, 60)) is None:
    pass
"""
ECHO = "while True: shm.hal_send(channel, *shm.hal_recv(channel, float('inf')))"


@pytest.fixture(params=[pytest.param("Ring", marks=needs_ring), "Pipes"])
def lane(request, monkeypatch):
    """The kind of lane that this test's listeners take."""
    if request.param == "Pipes":
        monkeypatch.setattr("plughal_shm.channel.RING_MARK", "")
    return request.param


@pytest.fixture
def listening(lane):
    """A listener, and a function that returns both ends of a new channel to it."""
    listener, address = shm.hal_listen(None)
    endpoints = [listener]

    def connect():
        endpoints.append(near := shm.hal_connect(address))
        endpoints.append(far := shm.hal_accept(listener, os.getpid(), 10))
        assert type(near.lane).__name__ == type(far.lane).__name__ == lane
        return near, far

    connect.address = address
    yield listener, connect
    for endpoint in reversed(endpoints):
        shm.hal_hang_up(endpoint)


@pytest.fixture
def ends(listening):
    return listening[1]()


@contextlib.contextmanager
def peer(listening, code):
    """A process that connects and runs the code, and this end of its channel."""
    listener, connect = listening
    connecting = f"channel = shm.hal_connect({connect.address!r})"
    with background_python(PEER.format(connecting, code)) as process:
        assert process.stdout.readline()
        with contextlib.closing(shm.hal_accept(listener, process.pid, 60)) as channel:
            yield process, channel


@contextlib.contextmanager
def reads_and_writes():
    """Count this thread's system calls of those two kinds, as the kernel does."""
    if not os.path.exists("/proc/thread-self/io"):
        pytest.skip("this kernel does not count a thread's reads and writes")
    counts = {}
    with open("/proc/thread-self/io", "rb", buffering=0) as file:
        before = os.pread(file.fileno(), 4096, 0).split()
        yield counts
        after = os.pread(file.fileno(), 4096, 0).split()
    for name, key, own in (("reads", b"syscr:", 1), ("writes", b"syscw:", 0)):
        at = before.index(key) + 1
        counts[name] = int(after[at]) - int(before[at]) - own


def note_sleeps(endpoint, monkeypatch):
    """Return a list that gets the timeout of each wait that the endpoint leaves to the kernel."""
    sleeps, sleep = [], endpoint.sleep
    monkeypatch.setattr(endpoint, "sleep", lambda timeout: sleeps.append(timeout) or sleep(timeout))
    return sleeps


def numbered(number):
    return (b"%d," % number * 125)[: number % 251]


def test_messages_arrive_whole_and_in_order_and_then_the_hanging_up(ends):
    near, far = ends
    messages = [bytes([size]) * size for size in (0, 1, 250, *range(2, 15))]
    assert shm.hal_recv(far, 0) is None
    for message in messages:
        shm.hal_send(near, message, ())
    shm.hal_hang_up(near)
    assert [shm.hal_recv(far, 0) for _ in messages] == [(message, ()) for message in messages]
    for _ in range(2):
        with pytest.raises(hal.ClosedError):
            shm.hal_recv(far, 10)


def test_messages_keep_their_order_as_the_ring_and_its_stamps_wrap_around(ends):
    near, far = ends
    capacity, sent = shm.hal_capacity(near), 0
    bursts = itertools.cycle((1, capacity, 7, capacity - 1, 100))
    while sent < (1 << 16) + 2 * capacity:
        messages = [numbered(number) for number in range(sent, sent + next(bursts))]
        for message in messages:
            shm.hal_send(near, message, ())
        assert [shm.hal_recv(far, 0)[0] for _ in messages] == messages
        assert shm.hal_recv(far, 0) is None
        sent += len(messages)
    assert shm.hal_recv(near, 0) is None


def test_a_full_channel_refuses_more_and_loses_nothing(ends):
    near, far = ends
    for _ in range(3):
        messages = []
        with pytest.raises(hal.ClosedError, match="stopped reading"):  # noqa: PT012
            for number in range(10_000):
                shm.hal_send(near, numbered(number), ())
                messages.append(numbered(number))
        assert len(messages) >= shm.hal_capacity(near) >= 16
        shm.hal_send(far, b"the other way", ())
        assert shm.hal_recv(near, 0) == (b"the other way", ())
        assert [shm.hal_recv(far, 0)[0] for _ in messages] == messages
        assert shm.hal_recv(far, 0) is None


@on_a_ring
def test_each_message_read_from_a_full_ring_makes_room_for_one(ends):
    near, far = ends
    capacity = shm.hal_capacity(near)
    for number in range(capacity):
        shm.hal_send(near, numbered(number), ())
    for number in range(2 * capacity):
        with pytest.raises(hal.ClosedError, match="stopped reading"):
            shm.hal_send(near, b"one too many", ())
        assert shm.hal_recv(far, 0) == (numbered(number), ())
        shm.hal_send(near, numbered(number + capacity), ())


@on_a_ring
def test_a_message_too_long_for_a_cell_is_refused(ends):
    near, far = ends
    with pytest.raises(ValueError, match="250 bytes, not 251"):
        shm.hal_send(near, bytes(251), ())
    assert shm.hal_recv(far, 0) is None


@on_a_ring
def test_a_message_to_a_polling_peer_and_its_answer_take_no_system_call(listening, monkeypatch):
    with peer(listening, f"channel.lane.patience = 100\n{ECHO}") as (_, channel):
        channel.lane.patience, sleeps = 100, note_sleeps(channel, monkeypatch)
        with reads_and_writes() as counts:
            for number in range(100):
                shm.hal_send(channel, numbered(number), ())
                assert shm.hal_recv(channel, 100) == (numbered(number), ())
    assert (counts, sleeps) == ({"reads": 0, "writes": 0}, [])


@needs_ring
def test_a_call_to_a_polling_worker_rings_no_bell(spawn):
    worker = spawn()
    worker.call("execute", "from plughal_shm import sockets")
    worker.call("execute", "for each in sockets._all_endpoints(): each.lane.patience = 100")
    worker.call("echo", 0)
    with reads_and_writes() as counts:
        for number in range(100):
            assert worker.call("echo", number) == number
    assert counts["writes"] == 0


def test_a_sleeping_peer_is_woken_by_one_write(listening):
    with peer(listening, ECHO) as (process, channel):
        for number in range(5):
            wait_until(lambda: state_of(process.pid) == "S")
            with reads_and_writes() as counts:
                shm.hal_send(channel, numbered(number), ())
            assert counts == {"reads": 0, "writes": 1}
            assert shm.hal_recv(channel, 60) == (numbered(number), ())


def test_no_message_is_missed_as_its_reader_falls_asleep(listening):
    never_polls = "import plughal_shm.lanes\nplughal_shm.lanes.SPIN_SECONDS = 0\n"
    with peer(listening, never_polls + ECHO) as (_, channel):
        for number in range(2000):
            channel.lane.patience = number % 20 * 1e-6
            shm.hal_send(channel, numbered(number), ())
            assert shm.hal_recv(channel, math.inf) == (numbered(number), ())


@pytest.mark.parametrize("waiter", ["channel", "listener"])
def test_an_idle_receiver_sleeps(listening, ends, waiter, monkeypatch):
    (listener, _), (near, far) = listening, ends
    endpoint, wait = (far, shm.hal_recv) if waiter == "channel" else (listener, shm.hal_ready)
    # This leaves a ring's bell rung for a message that has been read.
    far.lane.doze()
    shm.hal_send(near, b"", ())
    far.lane.wake()
    assert shm.hal_recv(far, 0) == (b"", ())
    wait(endpoint, 0.001)
    sleeps, start = note_sleeps(endpoint, monkeypatch), time.thread_time()
    assert not wait(endpoint, 0.5)
    assert time.thread_time() - start < 0.25
    assert len(sleeps) == 1


@pytest.mark.parametrize("waiter", ["channel", "listener"])
def test_a_death_ends_the_sleep_that_it_happens_in(listening, waiter, monkeypatch):
    def kill():
        wait_until(lambda: sleeps)
        process.kill()

    # Not os.fork, whose handlers would close the channel in the child.
    code = "import ctypes\nctypes.PyDLL(None).fork() and print(flush=True)\ntime.sleep(600)"
    with peer(listening, code) as (process, channel):
        process.stdout.readline()
        sleeps = note_sleeps(channel if waiter == "channel" else listening[0], monkeypatch)
        (killer := threading.Thread(target=kill)).start()
        if waiter == "listener":
            assert shm.hal_ready(listening[0], math.inf) == [channel]
        with pytest.raises(hal.ClosedError, match="hung up or died"):
            shm.hal_recv(channel, math.inf if waiter == "channel" else 0)
        killer.join()
    assert sleeps == [math.inf]


def test_a_listener_that_never_sleeps_notices_a_death(listening, ends):
    (listener, _), (near, far) = listening, ends
    with peer(listening, "shm.hal_send(channel, b'last words', ())") as (process, channel):
        process.wait()
        assert shm.hal_recv(channel, 0) == (b"last words", ())
        shm.hal_send(near, b"never read", ())
        assert far in shm.hal_ready(listener, 60)
        wait_until(lambda: channel in shm.hal_ready(listener, 60))
        with pytest.raises(hal.ClosedError, match="hung up or died"):
            shm.hal_recv(channel, 0)


def test_polls_that_bring_nothing_grow_rare_until_one_pays(ends):
    near, far = ends
    polled = []
    for number in range(300):
        polled += [number] * (far.lane.patience > 0)
        assert shm.hal_recv(far, 1e-4) is None
    assert polled == [0, 1, 3, 7, 15, 31, 63, 127, 255]
    while not far.lane.patience:
        assert shm.hal_recv(far, 1e-4) is None
    far.lane.patience = 100
    while not far.lane.paid:  # the message may come before the poll has begun
        (sender := threading.Timer(0.01, shm.hal_send, (near, b"", ()))).start()
        assert shm.hal_recv(far, 100) == (b"", ())
        sender.join()
    assert shm.hal_recv(far, 1e-4) is None
    assert far.lane.patience == lanes.SPIN_SECONDS


def test_clients_are_told_to_yield_while_they_outnumber_the_cores(listening, monkeypatch):
    def yielding_after_calls_from(callers):
        for near, far in callers * 30:
            shm.hal_send(near, b"call", ())
            assert shm.hal_ready(listener, 10) == [far]
            shm.hal_send(far, *shm.hal_recv(far, 0))
            assert shm.hal_recv(near, 0) == (b"call", ())
        return [near.lane.is_crowded for near, _ in callers]

    monkeypatch.setattr("plughal_shm.listener._CORES", 2)
    monkeypatch.setattr("plughal_shm.listener._RECENT_MESSAGES", 12)
    listener, connect = listening
    clients = [connect() for _ in range(3)]
    assert yielding_after_calls_from(clients[:2]) == [False, False]
    assert yielding_after_calls_from(clients) == [True, True, True]
    assert yielding_after_calls_from(clients[1:]) == [False, False]


def test_a_caller_yields_while_it_and_its_peers_outnumber_the_cores(listening, monkeypatch):
    def yielding_after_calls_to(peers):
        for _ in range(2):
            for near, far in peers:
                shm.hal_send(near, b"call", ())
                assert shm.hal_recv(far, 0) == (b"call", ())
            assert shm.hal_recv(peers[0][0], 1e-4) is None
        return [far.lane.is_crowded for _, far in peers]

    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr("plughal_shm.census._INTERVAL_SECONDS", 0)
    monkeypatch.setattr("plughal_shm.sockets._census._due", 0)
    workers = [listening[1]() for _ in range(2)]
    # Only these: another test's worker may be called at any time.
    monkeypatch.setattr("plughal_shm.sockets._calling_channels", lambda: [n for n, _ in workers])
    assert yielding_after_calls_to(workers[:1]) == [False]
    assert yielding_after_calls_to(workers) == [True, True]
    assert yielding_after_calls_to(workers[1:]) == [False]
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    assert yielding_after_calls_to(workers[1:]) == [True]
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {bool(pid)})  # a core for each
    assert yielding_after_calls_to(workers[1:]) == [False]


def test_polls_that_yield_grow_rare_unless_many_pay():
    def polls(paid, yields):
        backoff = lanes.Backoff()
        return sum(backoff.after_sleep(paid, yields) > 0 for _ in range(300))

    assert (polls(1, False), polls(100, True), polls(10, True)) == (300, 300, 8)


@on_a_ring
@pytest.mark.parametrize("plain_side", ["connects", "listens"])
def test_a_compiled_end_and_a_plain_end_agree_on_pipes(listening, plain_side, monkeypatch):
    monkeypatch.setenv("HAL_COMPILED", "0")
    with contextlib.ExitStack() as stack:
        if plain_side == "connects":
            process, channel = stack.enter_context(peer(listening, ECHO))
        else:
            process = stack.enter_context(background_python(PEER.format(LISTEN, ECHO)))
            channel = shm.hal_connect(process.stdout.readline().strip())
            stack.callback(channel.close)
        assert isinstance(channel.lane, lanes.Pipes)
        memory = system.memfd(b"test")
        for number in range(300):
            shm.hal_send(channel, numbered(number), [memory] * (number % 3))
            data, descriptors = shm.hal_recv(channel, 60)
            same = [os.path.sameopenfile(each.fileno(), memory.fileno()) for each in descriptors]
            assert (data, same) == (numbered(number), [True] * (number % 3))
        process.kill()
        with pytest.raises(hal.ClosedError):
            shm.hal_recv(channel, 60)


def test_exported_memory_is_shared_and_outlives_its_exporter(ends):
    near, far = ends
    memory = shm.hal_alloc(5000, "host", True)
    token, descriptor = shm.hal_export(memory)
    shm.hal_send(near, token, [descriptor])
    token, (descriptor,) = shm.hal_recv(far, 10)
    imported = shm.hal_import(Export(token, descriptor))
    memory.view[:] = 7
    shm.hal_free(memory)
    assert imported.view.tolist() == [7] * 5000


def test_memory_that_could_shrink_is_not_imported(tmp_path):
    unsealed = system.memfd(b"test")
    on_disk = Descriptor(os.open(tmp_path / "file", os.O_CREAT | os.O_RDWR))
    for descriptor in (unsealed, on_disk):
        os.ftruncate(descriptor.fileno(), 4096)
        with pytest.raises(hal.CorruptDataError, match="not sealed"):
            shm.hal_import(Export(b"memfd", descriptor))


def test_only_the_expected_process_is_accepted():
    listener, address = shm.hal_listen(None)
    stranger = shm.hal_connect(address)
    assert shm.hal_accept(listener, os.getppid(), 0) is None
    with pytest.raises(hal.ClosedError):
        shm.hal_recv(stranger, 10)


def test_another_users_listener_is_not_connected_to(monkeypatch):
    _listener, address = shm.hal_listen(None)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(hal.NotFoundError, match="of this user"):
        shm.hal_connect(address)

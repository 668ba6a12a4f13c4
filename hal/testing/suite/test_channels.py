"""Channels: the backend's own hooks between two processes, and then workers and servers on them."""

import math
import os
import signal
import threading
import time

import numpy as np
import pytest

import hal
from hal.plugin import Descriptor
from hal.testing.peer import PATIENCE_SECONDS

pytestmark = pytest.mark.channels

#: The most bytes and descriptors in a message, and the fewest unread messages that a channel holds.
MOST_BYTES, MOST_DESCRIPTORS, LEAST_CAPACITY = 250, 250, 16


def plain(messages):
    """What `receive` gives for messages that have no descriptors."""
    return [(message, []) for message in messages]


def new_descriptor():
    one_end, other_end = os.pipe()
    os.close(other_end)
    return Descriptor(one_end)


def inodes(descriptors):
    return [os.fstat(descriptor.fileno()).st_ino for descriptor in descriptors]


def wait_for_news(hooks, listener):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (ready := hooks.hal_ready(listener, 0.05)):
        assert time.monotonic() < deadline, "hal_ready lists nothing"
    return list(ready)


def test_messages_arrive_whole_and_in_order_each_way(here, peer, channel):
    sizes = (0, 1, 2, 63, 64, 65, MOST_BYTES - 1, MOST_BYTES)
    messages = [bytes(range(size)) for size in sizes] + [b"\0" * 9, b"same", b"same"]
    here.send(*messages)
    peer.send(*reversed(messages))
    assert peer.receive(len(messages)) == plain(messages)
    assert here.receive(len(messages)) == plain(reversed(messages))


def test_a_channel_holds_as_many_unread_messages_as_it_says(host_hooks, here, peer, channel):
    capacity = LEAST_CAPACITY
    if "hal_capacity" in host_hooks.present:
        capacity = host_hooks.hal_capacity(channel)
    assert capacity >= LEAST_CAPACITY
    messages = [n.to_bytes(MOST_BYTES, "little") for n in range(min(capacity, 4096))]
    for _ in range(2):  # reading makes the room anew
        here.send(*messages)
        peer.send(*messages)
        assert peer.receive(len(messages)) == plain(messages)
        assert here.receive(len(messages)) == plain(messages)


def test_sending_to_a_peer_that_does_not_read_neither_blocks_nor_loses(here, peer, channel):
    sent = []
    for number in range(5000):
        try:
            here.send(message := number.to_bytes(MOST_BYTES, "little"))
        except hal.ClosedError:
            break
        sent.append(message)
    assert len(sent) >= LEAST_CAPACITY
    assert peer.receive(len(sent)) == plain(sent)


def test_a_wait_that_brings_nothing_gives_none(host_hooks, listening, channel):
    for timeout in (0, 0.01):
        assert host_hooks.hal_recv(channel, timeout) is None
        assert host_hooks.hal_accept(listening[0], None, timeout) is None
        assert list(host_hooks.hal_ready(listening[0], timeout)) == []


def test_descriptors_come_with_their_own_messages(host_hooks, peer, channel):
    batches = [[new_descriptor() for _ in range(count)] for count in (2, 0, MOST_DESCRIPTORS, 1)]
    expected = [(b"%d" % len(batch), inodes(batch)) for batch in batches]
    for batch in batches:
        host_hooks.hal_send(channel, b"%d" % len(batch), batch)
    assert [inodes(batch) for batch in batches] == [numbers for _, numbers in expected]
    for batch in batches:
        for descriptor in batch:
            descriptor.close()  # the peer's are duplicates
    assert peer.receive(len(batches)) == expected


def test_a_descriptor_that_has_been_there_and_back_still_works(host_hooks, peer, channel):
    reader, writer = map(Descriptor, os.pipe())
    host_hooks.hal_send(channel, b"pipe", [writer])
    peer.echo(1)
    _, [returned] = host_hooks.hal_recv(channel, PATIENCE_SECONDS)
    os.write(returned.fileno(), b"through")
    assert os.read(reader.fileno(), 100) == b"through"


def test_one_thread_may_send_while_another_receives(here, peer, channel):
    messages, received = [b"%d" % number for number in range(500)], []
    room = threading.Semaphore(LEAST_CAPACITY)

    def send():
        for message in messages:
            if not room.acquire(timeout=PATIENCE_SECONDS):
                return
            here.send(message)

    def receive():
        for _ in messages:
            received.extend(here.receive())
            room.release()

    threads = [threading.Thread(target=each, daemon=True) for each in (send, receive)]
    for thread in threads:
        thread.start()
    peer.echo(len(messages))
    for thread in threads:
        thread.join()
    assert received == plain(messages)


def test_ctrl_c_interrupts_a_wait_and_the_channel_goes_on(host_hooks, here, peer, channel):
    def wait():
        timer.start()
        host_hooks.hal_recv(channel, PATIENCE_SECONDS)

    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        with pytest.raises(KeyboardInterrupt):
            wait()
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() < deadline, "it was raised only once the wait had run out"
    peer.send(b"later")
    assert host_hooks.hal_recv(channel, math.inf)[0] == b"later"


def test_the_last_messages_come_before_the_hanging_up(host_hooks, here, peer, channel):
    here.send(b"never read")
    peer.send(b"one", b"two")
    peer.hang_up()
    assert here.receive(3) == [*plain([b"one", b"two"]), None]
    for timeout in (0, PATIENCE_SECONDS):
        with pytest.raises(hal.ClosedError):
            host_hooks.hal_recv(channel, timeout)


def test_the_side_that_connected_hears_of_the_hanging_up_too(here, peer, channel):
    here.send(b"last")
    here.hang_up(channel)
    here.hang_up(channel)
    assert peer.receive(3) == [(b"last", []), None, None]


def test_ready_lists_those_that_have_news(host_hooks, here, peer, listening, connect_peer):
    listener, address = listening
    connect_peer()  # which stays quiet
    channel = connect_peer()
    peer.send(b"one", b"two")
    for message in (b"one", b"two"):
        assert wait_for_news(host_hooks, listener) == [channel]
        assert host_hooks.hal_recv(channel, 0)[0] == message
    peer.hang_up()
    assert wait_for_news(host_hooks, listener) == [channel]
    here.hang_up(channel)
    assert list(host_hooks.hal_ready(listener, 0)) == []
    peer.connect(address)
    assert wait_for_news(host_hooks, listener) == [listener]


def test_only_the_expected_process_is_accepted(here, peer, listening):
    listener, address = listening
    peer.attempt("connect", address)
    assert here.accept(listener, os.getpid(), 0.05) is None
    assert here.accept(listener, os.getpid(), 0) is None


def test_a_listener_that_is_hung_up_leaves_its_channels_open(here, peer, listening, channel):
    here.hang_up(listening[0])
    here.hang_up(listening[0])
    here.send(b"still there")
    peer.echo(1)
    assert here.receive() == plain([b"still there"])
    assert peer.attempt("connect", listening[1]) == "NotFoundError"


def test_a_name_is_one_listeners_until_it_is_hung_up(here, peer, name):
    name += " /é%"
    assert peer.locate(name) is None
    listener, address = here.listen(name)
    assert peer.locate(name) == (address, os.getpid())
    assert peer.attempt("listen", name) == here.attempt("listen", name) == "AlreadyExistsError"
    assert peer.locate(name) == (address, os.getpid())
    here.hang_up(listener)
    assert peer.locate(name) is None
    address = peer.hold_name(name)
    assert here.locate(name) == (address, peer.pid())


def test_a_name_is_taken_over_in_one_step(host_hooks, name):
    if "hal_rename" not in host_hooks.present:
        pytest.skip("it has no hal_rename")
    (old, _), (new, address) = host_hooks.hal_listen(name), host_hooks.hal_listen(None)
    try:
        host_hooks.hal_rename(new, name)
        host_hooks.hal_hang_up(old)
        assert host_hooks.hal_locate(name) == (address, os.getpid())
    finally:
        host_hooks.hal_hang_up(old)
        host_hooks.hal_hang_up(new)
    assert host_hooks.hal_locate(name) is None


def test_a_board_is_shared_and_each_seat_has_one_holder(host_hooks, name):
    if "hal_post_board" not in host_hooks.present:
        pytest.skip("it has no boards")
    assert host_hooks.hal_open_board(name) is None
    board, posted = host_hooks.hal_post_board(name, np.arange(16, dtype=np.uint8))
    with pytest.raises(hal.AlreadyExistsError):
        host_hooks.hal_post_board(name, np.zeros(8, np.uint8))
    (first, view, one), (second, _, two) = (host_hooks.hal_open_board(name) for _ in range(2))
    view[0] = 99
    assert (posted.tolist(), one, two) == ([99, *range(1, 16)], 1, 2)
    host_hooks.hal_leave_board(first)
    assert [host_hooks.hal_is_seated(second, seat) for seat in range(4)] == [1, 0, 1, 0]
    host_hooks.hal_leave_board(board)
    assert (host_hooks.hal_is_seated(second, 0), host_hooks.hal_open_board(name)) == (False, None)
    for each in (second, second, first):
        host_hooks.hal_leave_board(each)
    assert view[0] == 99


def test_a_death_is_noticed_although_a_child_of_the_peer_lives_on(
    host_hooks, here, peer, listening, channel, fork_peer, kill_peer
):
    peer.send(b"last words")
    fork_peer(False)
    kill_peer()
    assert here.receive() == plain([b"last words"])
    assert wait_for_news(host_hooks, listening[0]) == [channel]
    assert here.receive(2) == [None, None]


def test_a_name_goes_with_its_process_and_not_to_a_forked_child(
    here, peer, name, fork_peer, kill_peer
):
    address = peer.hold_name(name)
    fork_peer(True)
    assert here.locate(name) == (address, peer.pid())
    kill_peer()
    assert here.locate(name) is None
    assert here.attempt("connect", address) == "NotFoundError"
    _, address = here.listen(name)
    assert here.locate(name) == (address, os.getpid())


def test_a_worker_runs_on_them(run_on_host):
    program = """
        with hal.spawn(Echo) as worker:
            print(worker.call("echo", np.arange(100_000)).sum())
            shared = hal.shared_array(3, "u1")
            worker.call("echo", shared)[:] = 7
            print(shared.sum())
            try:
                worker.call("die")
            except hal.WorkerDiedError as error:
                print(error.returncode)
    """
    assert run_on_host(program).split() == ["4999950000", "21", "-9"]


def test_a_server_runs_on_them(run_on_host):
    program = """
        with hal.Server(Echo(), name, threads=2).start():
            with hal.connect(name) as one, hal.connect(name) as other:
                futures = [each.submit("echo", n) for n in range(50) for each in (one, other)]
                print(sum(future.result() for future in futures))
        try:
            hal.connect(name)
        except hal.NotFoundError:
            print("gone")
    """
    assert run_on_host(program).split() == ["2450", "gone"]


def test_replicas_stream_and_batch_on_them(run_on_host):
    program = """
        class Model:
            def count(self, stop):
                yield from range(stop)

            @hal.batched
            def double(self, numbers):
                return [2 * number for number in numbers]

        with hal.Server(Model, name, replicas=2).start(), hal.connect(name) as client:
            streams = [client.call("count", 100) for _ in range(20)]
            futures = [client.submit("double", n) for n in range(100)]
            print(sum(map(sum, zip(*streams))), sum(future.result() for future in futures))
    """
    assert run_on_host(program).split() == ["99000", "9900"]

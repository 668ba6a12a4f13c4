"""Named servers and their clients."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import textwrap
import threading
import time

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.ipc.client.text import failure_of
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire import signals
from hal.plugin.discovery import host_hooks
from hal.tree.messages import pack
from support.processes import background_python, forked, run_python, slot_sizes, wait_until
from support.service import Service

pytestmark = pytest.mark.core
MIB = 1 << 20
CALL_HEADING = bytes([signals.VERSION, signals.CALL, 0, 0, 0])
CLIENT = """
client = hal.connect("service")
{}
print("ready", flush=True)
time.sleep(600)
"""


@contextlib.contextmanager
def served(options="", prelude=""):
    """A server in another process, and a client of it."""
    code = f"""
        from support.service import Service
        {prelude}
        hal.serve(Service(), "service", {options})
    """
    with background_python(code) as process, hal.connect("service", timeout=60) as client:
        yield process, client


@contextlib.contextmanager
def other_client(statements):
    with background_python(CLIENT.format(textwrap.dedent(statements))) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


@pytest.fixture
def server():
    with hal.Server(Service(), "service").start() as server:
        yield server


def blocked(client, folder, result=None):
    folder.mkdir(exist_ok=True)
    future = client.submit("block", str(folder), result)
    wait_until((folder / "started").exists)
    return future


def test_many_processes_and_threads_each_get_their_own_answers():
    work = """
        import concurrent.futures
        client = hal.connect("service")
        def check(n):
            found = client.proxy.add_in_place(np.full(1 + n * 997, n), os.getpid())
            return (found == n + os.getpid()).all()
        print(all(concurrent.futures.ThreadPoolExecutor(4).map(check, range(100))))
    """
    with served() as (process, client), concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_python, [work] * 3)) == ["True\n"] * 3
        assert client.pid == client.call("pid") == process.pid


def test_calls_are_pipelined_and_awaited(server):
    async def main(client):
        return await asyncio.gather(*(client.submit("full", 3, n) for n in range(50)))

    with hal.connect("service") as client:
        assert [array[0] for array in asyncio.run(main(client))] == list(range(50))


def test_connect_waits_for_a_server_that_is_starting():
    with pytest.raises(hal.NotFoundError, match=r"no server 'service' after 0\.05 s"):
        hal.connect("service", timeout=0.05)
    with served(prelude="time.sleep(0.3)") as (_, client):
        assert client.proxy(1) == 2


def test_a_live_name_is_refused_and_a_dead_ones_is_free(shm_folder):
    with served() as (process, _):
        with pytest.raises(hal.AlreadyExistsError, match="server named 'service' is running"):
            hal.Server(Service(), "service")
        process.kill()
        process.wait()
        with pytest.raises(hal.NotFoundError):
            hal.connect("service")
        with hal.Server(Service(), "service").start(), hal.connect("service") as client:
            assert client.call("pid") == os.getpid()
    assert not list(shm_folder.iterdir())


@pytest.mark.parametrize("name", ["org/model", "../x", "größe 模型"])
def test_a_name_is_text_and_apart_from_bundles(name):
    with hal.Server(Service(), name).start(), hal.publish(name, 1), hal.connect(name) as client:
        assert client.proxy(1) == 2
        assert [bundle.name for bundle in hal.bundles()] == [name]


def test_a_death_is_raised_by_calls_in_flight_and_later_ones(tmp_path):
    with served() as (process, client):
        running, waiting = blocked(client, tmp_path), client.submit("pid")
        process.kill()
        assert f"(process {process.pid}) died during the call to 'block'" in str(
            running.exception()
        )
        assert "died before it began the call to 'pid'" in str(waiting.exception())
        with pytest.raises(hal.WorkerDiedError, match="Connect again"):
            client.call("pid")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_once_the_calls_in_flight_are_done(tmp_path, number, threads):
    prelude = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    with (
        served(f"threads={threads}", prelude) as (process, client),
        hal.connect("service") as other,
    ):
        futures = [blocked(client, tmp_path, 1), client.submit("echo", 2), other.submit("echo", 3)]
        process.send_signal(number)
        (tmp_path / "go").touch()
        assert [future.result() for future in futures] == [1, 2, 3]
        assert process.wait() == 0
        with pytest.raises(hal.WorkerDiedError, match="stopped"):
            client.call("pid")


@pytest.mark.parametrize("threads", [1, 2])
def test_a_method_that_exits_ends_the_server(threads):
    with served(f"threads={threads}") as (process, client):
        with pytest.raises(hal.WorkerDiedError):
            client.call("execute", "raise SystemExit(3)")
        assert process.wait() == 3


def test_a_method_may_stop_its_own_server():
    class Stoppable:
        def quit(self):
            server.close()
            return "bye"

    with hal.Server(Stoppable(), "service").start() as server, hal.connect("service") as client:
        assert client.call("quit") == "bye"
    with pytest.raises(hal.ClosedError):
        server.run()


def test_calls_run_one_at_a_time_by_default(server, tmp_path):
    with hal.connect("service") as client, hal.connect("service") as other:
        first, second = blocked(client, tmp_path), other.submit("pid")
        assert not concurrent.futures.wait([second], 0.1).done
        (tmp_path / "go").touch()
        assert (first.result(), second.result()) == (None, os.getpid())


def test_with_threads_a_clients_calls_overtake_each_other(tmp_path):
    with (
        hal.Server(Service(), "service", threads=3).start(),
        hal.connect("service") as client,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        slow = pool.submit(client.call, "block", str(tmp_path), "slow")
        wait_until((tmp_path / "started").exists)
        found = pool.map(lambda n: client.call("full", 20_000 * (n % 3) + 1, n)[-1], range(200))
        assert list(found) == list(range(200))
        (tmp_path / "go").touch()
        assert slow.result() == "slow"


@pytest.mark.parametrize("threads", [1, 2])
def test_a_late_reply_is_dropped_and_the_connection_goes_on(tmp_path, threads):
    with hal.Server(Service(), "service", threads=threads).start():
        client = hal.connect("service", call_timeout=0.3)
        futures = [client.submit("block", str(tmp_path), n) for n in range(12)]
        with pytest.raises(hal.CallTimeoutError, match=r"'service' did not answer.*0.3 s"):
            client.call("block", str(tmp_path), "late")
        assert all(isinstance(future.exception(), hal.CallTimeoutError) for future in futures)
        (tmp_path / "go").touch()
        assert client.with_timeout(60).call("echo", "fresh") == "fresh"
        client.close()


def test_ctrl_c_abandons_one_call(server, tmp_path, assert_ctrl_c_ends):
    with hal.connect("service") as client:
        assert_ctrl_c_ends(client.call, "block", str(tmp_path), "late")
        (tmp_path / "go").touch()
        assert client.call("echo", "fresh") == "fresh"


def test_a_stopped_client_does_not_hold_up_the_others():
    stop = """
        futures = [client.submit("full", 1 << 19, n) for n in range(30)]
        print("ready", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    with served(f"pool_bytes={24 * MIB}") as (_, client), other_client(stop):
        assert [client.call("full", 1 << 19, n)[-1] for n in range(20)] == list(range(20))


def test_a_client_that_stalls_as_it_connects_holds_up_nobody(server):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stalled:
        stalled.connect("\0" + inner_of(server).door.address)
        with hal.connect("service") as client:
            assert client.proxy(1) == 2


@pytest.mark.parametrize("garbage", [b"", b"\xff" * 100, CALL_HEADING + b"\xff" * 100])
def test_a_client_that_sends_nonsense_harms_only_itself(server, garbage):
    hooks = host_hooks()
    with hal.connect("service") as client:
        channel = hooks.hal_connect(inner_of(server).door.address)
        with pytest.raises(hal.ClosedError):  # noqa: PT012
            while True:  # it never reads, so it is dropped even if it is answered
                hooks.hal_send(channel, garbage, ())
                time.sleep(0.0005)
        assert client.proxy(1) == 2


def test_a_client_that_is_killed_mid_call_gives_its_slots_back(tmp_path):
    with served() as (process, client):
        client.call("pid")
        before = slot_sizes(process.pid)
        work = f"""
            kept = client.call("full", 1 << 20, 1)
            client.submit("block", {str(tmp_path)!r}, np.zeros(1 << 20))
        """
        with other_client(work):
            wait_until((tmp_path / "started").exists)
            assert sum(slot_sizes(process.pid)) > 16 * MIB
        (tmp_path / "go").touch()
        wait_until(lambda: slot_sizes(process.pid) == before)
        assert client.proxy(1) == 2


def test_the_pool_is_bounded_and_takes_idle_slots_back():
    with served(f"pool_bytes={10 * MIB}") as (process, client), contextlib.ExitStack() as stack:
        clients = [stack.enter_context(hal.connect("service")) for _ in range(5)]
        kept = [each.call("full", 1 << 19, n) for n, each in enumerate(clients * 2)]
        assert [array[-1] for array in kept] == list(range(10))
        assert sum(size for size in slot_sizes(process.pid) if size > 64 << 10) <= 10 * MIB
        with pytest.raises(hal.OutOfMemoryError, match=r"pool of 10,485,760.*pool_bytes"):
            client.call("full", 2 << 20, 0)
        assert client.proxy(1) == 2


def test_a_client_too_many_is_told_so_and_may_come_back():
    with hal.Server(Service(), "service", max_clients=1).start() as server:
        with hal.connect("service") as first:
            assert first.proxy(1) == 2
            with pytest.raises(hal.ClosedError, match=r"has 1 already.*max_clients"):
                hal.connect("service").proxy(1)
        wait_until(lambda: not server.clients)
        with hal.connect("service") as later:
            assert later.proxy(1) == 2


def test_the_server_itself_refuses_private_methods_and_pickles(server):
    hooks = host_hooks()
    link = ReferenceLink(
        hooks, hooks.hal_connect(inner_of(server).door.address), "the server", False
    )

    def error_for(kind, name, tree):
        slot = link.write(pack(tree, "arguments"), None, ())
        link.send(kind, slot.sequence, name, slot)
        return failure_of(link.receive(60), False)

    with contextlib.closing(link):
        for name in (b"_private", b"__reduce__", b"__init__"):
            with pytest.raises(AttributeError, match="only public methods"):
                raise error_for(signals.CALL, name, ())
        with pytest.raises(hal.CorruptDataError, match="unknown kind"):
            raise error_for(signals.START, b"", pickle.dumps((print, (), {})))


def test_another_users_process_is_turned_away(monkeypatch):
    hooks = host_hooks()
    listener, address = hooks.hal_listen(None)
    channel, other = hooks.hal_connect(address), os.geteuid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: other)
        assert hooks.hal_accept(listener, None, 0) is None
    with pytest.raises(hal.ClosedError):
        hooks.hal_recv(channel, 10)


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_class_is_loaded_only_if_the_server_allows_it(allow_pickle):
    @dataclasses.dataclass
    class Batch:
        size: int

    with served(f"allow_pickle={allow_pickle}") as (_, client):
        found = client.call("evaluate", "type(x).__name__", Batch(3))
    assert found == ("Batch" if allow_pickle else "dict")


def test_a_forked_child_and_a_pickle_connect_afresh():
    def in_child():
        assert [client.call("echo", -n) for n in range(50)] == [-n for n in range(50)]

    with served() as (_, client):
        with forked(in_child):
            assert client.call("echo", 1) == 1
        with pickle.loads(pickle.dumps(client)) as twin:
            assert twin.call("echo", 2) == client.call("echo", 2)


def test_an_idle_server_does_not_wake():
    def switches():
        with open(f"/proc/{process.pid}/status") as status:
            return [line for line in status if "ctxt_switches" in line]

    with served() as (process, client):
        client.call("pid")
        wait_until(lambda: (before := switches(), time.sleep(0.3)) and switches() == before)


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        ((Service, "service"), {}, TypeError),
        (([], ""), {}, ValueError),
        (("service", []), {}, TypeError),
        (([], "service"), {"threads": 0}, ValueError),
        (([], "service"), {"pool_bytes": "1G"}, TypeError),
    ],
)
def test_bad_arguments_are_refused_before_the_name_is_taken(arguments, options, error):
    with pytest.raises(error):
        hal.serve(*arguments, **options)
    hal.Server([], "service").close()


def test_a_client_that_has_left_makes_room_at_once():
    with served("max_clients=2"):
        for number in range(100):
            with hal.connect("service") as client:
                assert client.proxy(number) == number + 1


def test_a_child_that_a_method_forks_can_be_terminated():
    with served() as (_, client):
        client.call("execute", "from multiprocessing.context import ForkProcess")
        client.call("execute", "p = ForkProcess(target=time.sleep, args=(600,))")
        client.call("execute", "p.start(); time.sleep(0.2); p.terminate(); p.join()")
        assert client.call("evaluate", "p.exitcode") == -signal.SIGTERM


def test_one_connection_can_keep_every_thread_busy():
    class Meeting:
        barrier = threading.Barrier(64)

        def meet(self):
            return self.barrier.wait(30)

    with hal.Server(Meeting(), "service", threads=64).start(), hal.connect("service") as client:
        futures = [client.submit("meet") for _ in range(64)]
        assert sorted(future.result() for future in futures) == list(range(64))
        with concurrent.futures.ThreadPoolExecutor(64) as pool:
            assert sorted(pool.map(client.call, ["meet"] * 64)) == list(range(64))


def test_a_class_that_cannot_be_pickled_goes_to_a_server_that_would_not_load_it():
    code = """
        import dataclasses, threading

        @dataclasses.dataclass
        class Batch:
            size: int
            lock = threading.Lock()

        with hal.connect("service") as client:
            print(client.call("evaluate", "repr(x)", Batch(3)))
    """
    with served():
        assert run_python(code) == "{'size': 3}\n"


def test_a_server_that_runs_out_of_descriptors_names_the_limit_and_goes_on():
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    with served("max_clients=1000", prelude) as (_, first):
        with contextlib.ExitStack() as stack:
            clients = [first]
            with pytest.raises(hal.ClosedError, match=r"limit of 128 open files.*ulimit -n"):  # noqa: PT012
                while len(clients) < 128:
                    client = stack.enter_context(hal.connect("service"))
                    assert client.proxy(1) == 2
                    clients.append(client)
            assert len(clients) > 10
            assert [client.proxy(1) for client in clients] == [2] * len(clients)
        with hal.connect("service") as later:
            assert later.proxy(1) == 2


def test_an_object_array_of_strings_needs_no_pickle():
    with hal.Server(Service(), "words").start(), hal.connect("words") as client:
        grid = np.array([["a\0", np.str_("ß")], ["", "d"]], object)
        for sent in (grid, grid.T, grid[:0], grid[0, 0, ...]):
            arrived = client.call("echo", sent)
            assert (arrived.dtype, arrived.shape) == (object, sent.shape)
            assert arrived.tolist() == sent.tolist()
        with pytest.raises(TypeError, match="allow_pickle=True on both sides"):
            client.call("echo", np.array(["a", None]))

"""Clients that go from one server to the next: after a restart, and when a name is taken over."""

import concurrent.futures
import contextlib
import os
import pickle
import threading

import pytest

import hal
from support.models import Model, served, started
from support.processes import background_python, wait_until

SHAPES = ["", "replicas=2"]


def start_server(options):
    target = "Model" if "replicas" in options else "Model()"
    return background_python(
        f"from support.models import Model; hal.serve({target}, 'model', {options})"
    )


@pytest.mark.parametrize(("before", "after"), [SHAPES, SHAPES[::-1]])
def test_calls_that_had_not_begun_go_to_the_next_server(before, after, tmp_path):
    with served(before, reconnect=True) as (process, client):
        running = [started(client, "block", tmp_path / str(pid)) for pid in client.pids]
        waiting = [client.submit("log", str(tmp_path / "log"), n) for n in range(20)]
        process.kill()
        assert [future.exception().started for future in running] == [True] * len(running)
        waiting.append(client.submit("log", str(tmp_path / "log"), 20))
        with start_server(after) as successor:
            assert [future.result() for future in waiting] == list(range(21))
            assert (client.pid, client.stats().calls) == (successor.pid, 21)
            assert len(client.broadcast("pid")) == (2 if after else 1)
        assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(21))


def test_without_reconnect_the_error_says_whether_the_call_had_begun(tmp_path):
    with served() as (process, client):
        running, waiting = started(client, "block", tmp_path), client.submit("pid")
        process.kill()
        errors = [pickle.loads(pickle.dumps(each.exception())) for each in (running, waiting)]
        assert [error.started for error in errors] == [True, False]


def test_a_call_waits_only_so_long_and_the_connection_outlives_that(monkeypatch):
    monkeypatch.setattr("hal.ipc.client.connection._RECONNECT_SECONDS", 0.2)
    with hal.Server(Model(), "model").start():
        client = hal.connect("model", reconnect=True)
        twin, handle = pickle.loads(pickle.dumps(client)), client.call("tallies", 1)["tallies"][0]
    with pytest.raises(hal.WorkerDiedError, match=r"waited 0\.2 s") as caught:
        client.call("pid")
    assert not caught.value.started
    with pytest.raises(hal.CallTimeoutError):
        client.with_timeout(0.05).call("pid")
    with pytest.raises(hal.WorkerDiedError):
        client.stats()
    with hal.Server(Model(), "model").start(), client, twin:
        assert client.call("pid") == twin.call("pid") == os.getpid()
        with pytest.raises(hal.ClosedError, match="restarted"):
            handle.call("add", 1)


def test_closing_does_not_wait_for_a_server_to_come_back():
    with hal.Server(Model(), "model").start():
        client = hal.connect("model", reconnect=True)
    future = client.submit("pid")
    client.close()
    assert isinstance(future.exception(), hal.WorkerDiedError)


@pytest.mark.parametrize(("before", "after"), [("", ""), SHAPES, SHAPES[::-1]])
def test_a_name_is_taken_over_with_no_failed_call(before, after, tmp_path):
    stop, log = threading.Event(), tmp_path / "log"

    def call_on(name, connect):
        count = 0
        while not stop.is_set():
            with connect() as client:
                assert client.call("log", str(log), line := f"{name}{count}") == line
            count += 1
        return count

    with served(before) as (old, client), concurrent.futures.ThreadPoolExecutor(3) as pool:
        items, slow = client.call("count", 1000), started(client, "forever", tmp_path)
        kept, fresh = lambda: contextlib.nullcontext(client), lambda: hal.connect("model")
        loops = [pool.submit(call_on, *each) for each in zip("abc", (kept, kept, fresh))]
        with start_server(f"replace=True, {after}") as new:
            try:
                wait_until(lambda: client.pid == new.pid or loops[0].done())
                assert (client.call("pid") in client.pids, slow.running()) == (True, True)
                assert (list(items), old.poll()) == (list(range(1000)), None)
                slow.cancel()
                assert old.wait() == 0
            finally:
                stop.set()
            count = sum(loop.result() for loop in loops)
    assert len(lines := log.read_text().split()) == len(set(lines)) == count


def test_a_client_with_quick_calls_leaves_a_server_that_another_keeps_open():
    with (
        hal.Server(Model(), "model").start(),
        hal.connect("model") as client,
        hal.connect("model") as other,
        other.call("count"),
    ):
        client.call("pid")
        with hal.Server(second := Model(), "model", replace=True).start():
            wait_until(lambda: client.call("keep", 1) or second.kept)


def test_of_servers_that_take_a_name_over_together_one_is_left():
    def start(_):
        barrier.wait()
        return hal.Server(Model(), "model", replace=True).start()

    barrier = threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
        servers = list(map(stack.enter_context, pool.map(start, range(20))))
        wait_until(lambda: sum("stopped" not in repr(server) for server in servers) == 1)


def test_an_idle_client_follows_the_name_and_a_failed_start_leaves_it_alone(tmp_path):
    (tmp_path / "broken").touch()
    with (
        hal.Server(first := Model(), "model", replace=True).start(),
        hal.connect("model") as client,
    ):
        with pytest.raises(RuntimeError, match="weights are missing"):
            hal.Server(Model, "model", replicas=1, args=(str(tmp_path),), replace=True)
        client.call("keep", 1)
        with hal.Server(second := Model(), "model", replace=True).start():
            wait_until(lambda: client.call("keep", 2) or second.kept)
            assert (first.kept[0], second.kept) == (1, [2])

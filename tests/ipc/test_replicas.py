"""Workers and servers with several processes."""

import concurrent.futures
import logging
import os
import re
import signal
import time
import weakref

import numpy as np
import pytest

import hal
from support.models import Model, endpoint_of, served, started
from support.processes import forked, holdings, is_running, wait_for_holdings, wait_until


@pytest.fixture(params=["replicas", "fleet"])
def way(request):
    return request.param


@pytest.fixture
def model(way):
    with endpoint_of(way) as endpoint:
        yield endpoint


def await_fresh(model, dead):
    def are_ready():
        return all(each.ready and each.pid not in dead for each in model.stats().replicas)

    wait_until(are_ready)


def busy_pid(model):
    (pid,) = (each.pid for each in model.stats().replicas if each.running)
    return pid


def test_a_call_goes_to_the_replica_that_is_free_and_a_broadcast_to_all(model, tmp_path):
    assert model.broadcast("pid") == model.pids
    assert len({*model.pids, os.getpid()}) == 3
    slow = started(model, "block", tmp_path)
    assert {model.call("pid") for _ in range(50)} == set(model.pids) - {busy_pid(model)}
    (tmp_path / "go").touch()
    slow.result()
    with pytest.raises(ZeroDivisionError):
        model.broadcast("evaluate", f"1 / (os.getpid() - {model.pids[1]})")
    assert model.stats().calls == 55


def test_one_clients_call_avoids_the_replica_that_another_keeps_busy(tmp_path):
    with endpoint_of("fleet") as model:
        started(model, "block", tmp_path)
        for _ in range(4):
            with hal.connect("model") as other:
                assert other.call("pid") != busy_pid(model)


def test_calls_do_not_stay_behind_a_stuck_one(model, tmp_path):
    first, second = (started(model, "block", tmp_path / name) for name in "ab")
    futures = [model.submit("add_in_place", np.full(1000, n), 1) for n in range(60)]
    (tmp_path / "a/go").touch()
    assert [future.result()[-1] for future in futures] == list(range(1, 61))
    assert (first.done(), second.done()) == (True, False)


def test_the_result_of_a_call_that_had_to_wait_is_not_kept(model, tmp_path, monkeypatch):
    for name in "ab":
        started(model, "block", tmp_path / name)
    future = model.submit("full", 1 << 17, 1)
    time.sleep(0.1)  # for the balancer to find it waiting, at what will be its last look
    monkeypatch.setattr("hal.ipc.client.balancing.monotonic", lambda: 0)
    for name in "ab":
        (tmp_path / name / "go").touch()
    result = weakref.ref(future.result())
    del future
    wait_until(lambda: result() is None)


def test_a_blocking_call_leaves_a_replica_that_is_stopped(model):
    os.kill(victim := model.call("pid"), signal.SIGSTOP)
    try:
        time.sleep(0.1)  # so that nothing but the call wakes its supervisor
        assert victim not in {model.call("pid") for _ in range(100)}
        assert model.ping() > 0
    finally:
        os.kill(victim, signal.SIGCONT)


def test_a_death_costs_only_the_call_that_was_running(model, tmp_path):
    doomed = started(model, "block", tmp_path / "a")
    victim, log = busy_pid(model), tmp_path / "log"
    other = started(model, "block", tmp_path / "b")
    futures = [model.submit("log", str(log), n) for n in range(40)]
    os.kill(victim, signal.SIGKILL)
    assert (type(error := doomed.exception()), error.started) == (hal.WorkerDiedError, True)
    (tmp_path / "b/go").touch()
    assert [future.result() for future in (other, *futures)] == [None, *range(40)]
    assert sorted(map(int, log.read_text().split())) == list(range(40))


def test_an_idle_replica_is_replaced_with_no_call(model):
    dead = model.pids
    for pid in dead:
        os.kill(pid, signal.SIGKILL)
    await_fresh(model, dead)
    assert (model.stats().restarts, model.broadcast("pid")) == (2, model.pids)


def test_calls_wait_while_no_replica_is_there(model):
    for pid in model.pids:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: not is_running(pid))
    assert model.call("echo", 1) == 1


def test_a_replica_that_overruns_is_replaced_though_it_keeps_the_interpreter(way, tmp_path):
    with endpoint_of(way, call_timeout=0.5) as model:
        stuck = started(model, "hog", tmp_path)
        victim = busy_pid(model)
        with pytest.raises(hal.CallTimeoutError, match=r"longer than 0\.5 s"):
            stuck.result()
        await_fresh(model, [victim])
        model.broadcast("aevaluate", "0")  # which leaves every link ready, and idle
        with pytest.raises(hal.CallTimeoutError):
            model.call("forever", str(tmp_path))
        wait_until((tmp_path / "finally").exists)
        hog = model.stats().latencies["hog"]
        assert (model.stats().restarts, hog.errors, hog.p50 >= 0.5) == (1, 1, True)


@pytest.mark.parametrize("is_server", [False, True])
def test_replicas_that_cannot_start_are_tried_ever_less_often(is_server, tmp_path, caplog, request):
    options = {"replicas": 1, "args": (str(tmp_path),)}
    if is_server:
        request.addfinalizer(hal.Server(Model, "model", **options).close)
    with hal.connect("model") if is_server else hal.spawn(Model, **options) as model:
        (tmp_path / "broken").touch()
        with pytest.raises(hal.WorkerDiedError):
            model.call("die")
        for _ in range(3):
            with pytest.raises(hal.WorkerDiedError, match="not start") as caught:
                model.call("pid")
            assert not caught.value.started
        assert "the weights are missing" in caplog.text
        assert re.findall(r"tried in (\S+) s", caplog.text)[:3] == ["0.05", "0.1", "0.2"]
        (tmp_path / "broken").unlink()
        await_fresh(model, [])
        assert model.call("echo", 1) == 1


def test_without_restart_the_others_go_on_until_none_is_left(spawn):
    model = spawn(Model, replicas=2, restart=False)
    with pytest.raises(hal.WorkerDiedError):
        model.call("die")
    assert model.broadcast("pid") == [model.call("pid")] == model.pids
    for method in ("die", "pid"):
        with pytest.raises(hal.WorkerDiedError):
            model.call(method)


def test_handles_and_iterators_stay_with_their_replica(model):
    first, second = (each["tallies"][0] for each in model.broadcast("tallies", 0))
    streams = [model.call("count", 50) for _ in range(2)]
    for number in range(50):
        assert [first.call("add", 1), second.call("add", 2)] == [number + 1, 2 * number + 2]
        assert [
            model.call("evaluate", "os.getpid()", each) for each in (first, second)
        ] == model.pids
        assert [next(items) for items in streams] == [number] * 2
    with pytest.raises(hal.ClosedError, match="another replica"):
        model.call("echo", [first, second])
    os.kill(victim := model.pids[0], signal.SIGKILL)
    await_fresh(model, [victim])
    with pytest.raises(hal.ClosedError, match="restarted"):
        first.call("add", 1)
    assert second.call("add", 0) == 100


def test_two_streams_go_to_two_replicas(model):
    with model.call("count"), model.call("count"):
        assert [each.running for each in model.stats().replicas] == [1, 1]


def test_references_reach_every_replica(model):
    shared = hal.shared_array(3, "i8")
    with hal.publish("weights", np.arange(5)), hal.open("shm") as device:
        weights, tensor = hal.attach("weights"), device.put(np.ones(4))
        for _ in range(2):
            assert model.broadcast("evaluate", "x.flags.writeable", weights) == [False] * 2
            model.broadcast("evaluate", "x.write(x.numpy() * 2)", tensor)
        model.call("add_in_place", shared, 7)
        assert (shared[0], tensor.numpy()[0]) == (7, 16)


def test_many_threads_each_get_their_own_answers(model):
    def check(number):
        return set(model.call("add_in_place", np.full(1 + number * 97, number), 1)) == {number + 1}

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(500)))


def test_a_forked_child_connects_to_the_replicas_afresh():
    with endpoint_of("fleet") as model, forked(lambda: model.broadcast("pid").index(model.pids[1])):
        assert model.call("echo", 1) == 1


def test_a_signal_stops_a_server_and_its_replicas_once_their_calls_are_done(tmp_path, shm_folder):
    with served("replicas=2") as (process, client):
        futures = [started(client, "block", tmp_path / name, name) for name in "ab"]
        pids = client.pids
        process.terminate()
        for name in "ab":
            (tmp_path / name / "go").touch()
        assert ([future.result() for future in futures], process.wait()) == (["a", "b"], 0)
        assert (any(map(is_running, pids)), os.listdir(shm_folder)) == (False, [])
        for _ in range(3):
            with pytest.raises(hal.WorkerDiedError, match="stopped"):
                client.call("pid")


def test_replicas_go_with_a_server_that_is_killed(tmp_path):
    with served("replicas=2") as (process, client):
        running, pids = started(client, "block", tmp_path), client.pids
        process.kill()
        assert running.exception().started
        wait_until(lambda: not any(map(is_running, pids)))
        with pytest.raises(hal.WorkerDiedError, match="died"):
            client.call("pid")


def test_nothing_is_left_after_replicas_have_come_and_gone(tmp_path, caplog):
    caplog.set_level(logging.ERROR)

    def use():
        with (
            hal.Server(Model, "model", replicas=2).start() as server,
            hal.connect("model") as client,
        ):
            os.kill(victim := client.pids[0], signal.SIGKILL)
            await_fresh(client, [victim])
            assert (client.broadcast("echo", 1), server.clients) == ([1, 1], 1)
            return client.pids

    hal.spawn(Model).close()
    before, pids = holdings(), use()
    assert not any(map(is_running, pids))
    (tmp_path / "broken").touch()
    for start in (hal.spawn, lambda *args, **options: hal.Server(*args, "model", **options)):
        with pytest.raises(RuntimeError, match="weights are missing"):
            start(Model, replicas=2, args=(str(tmp_path),))
    wait_for_holdings(before)


@pytest.mark.parametrize(
    ("start", "error", "words"),
    [
        (lambda: hal.spawn(Model, replicas=0), ValueError, "1 or more"),
        (lambda: hal.spawn(Model, replicas=1.5), TypeError, "whole number"),
        (lambda: hal.serve([], "model", replicas=2), TypeError, "a class, or a function"),
        (lambda: hal.serve(Model, "model"), TypeError, "replicas="),
        (lambda: hal.serve([], "model", call_timeout=1), ValueError, "replicas=1"),
        (lambda: hal.serve([], "model", args=(1,)), ValueError, "replicas=1"),
    ],
)
def test_options_that_do_not_fit_are_refused(start, error, words):
    with pytest.raises(error, match=words):
        start()

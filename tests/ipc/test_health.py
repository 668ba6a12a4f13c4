"""`ping`, `stats`, `max_queued` and `with_timeout`."""

import contextlib
import gc
import os
import signal
import time

import pytest

import hal
from hal.ipc.client.stats import stats_of
from hal.ipc.wire.board import Board, Terms
from support.models import Model, endpoint_of, started
from support.processes import background_python, is_running, state_of, wait_until

EVERY_WAY = pytest.mark.parametrize("way", ["worker", "replicas", "server", "fleet"])


def occupy(model, tmp_path, method="block"):
    return [started(model, method, tmp_path / str(n)) for n in range(len(model.pids))]


@EVERY_WAY
def test_they_answer_while_a_method_keeps_the_interpreter(way, tmp_path):
    with endpoint_of(way) as model, contextlib.ExitStack() as stack:
        assert 0 < model.ping() < 5
        count = len(occupy(model, tmp_path, "hog"))
        for _ in range(20):
            model.submit("pid")
        time.sleep(0.1)
        askers = [model]
        if isinstance(model, hal.Connection):
            askers.append(stack.enter_context(hal.connect("model")))
        for asker in askers:
            for _ in range(300):  # more than a channel holds
                asker.ping()
            wait_until(lambda asker=asker: asker.stats().queued == 20)
            stats = asker.stats()
            assert (stats.calls, stats.running, stats.running_method) == (0, count, "hog")
            assert 0.1 <= stats.running_for < 120


@pytest.mark.parametrize("way", ["worker", "server"])
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_ping_fails_for_a_process_that_is_stopped_or_dead(way, is_busy, tmp_path):
    with endpoint_of(way) as model:
        if is_busy:
            started(model, "block", tmp_path)
        os.kill(model.pid, signal.SIGSTOP)
        wait_until(lambda: state_of(model.pid) == "T")
        with pytest.raises(hal.CallTimeoutError, match="no life"):
            model.ping(timeout=0.05)
        assert model.stats().running == is_busy
        os.kill(model.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(model.pid))
        for ask in (model.ping, model.stats):
            with pytest.raises(hal.WorkerDiedError):
                ask()


@pytest.mark.parametrize("way", ["worker", "replicas", "local", "threads"])
def test_calls_are_counted_and_timed_by_method(way):
    with endpoint_of(way) as model:
        for number in range(20):
            model.call("sleep", 0.05 if number == 7 else 0.002)
        for method, *args in ("evaluate", "1 / 0"), ("aevaluate", "1 / 0"), ("nonsense",):
            model.submit(method, *args).exception()
        assert (list(model.call("count", 3)), model.call("soon", 1)) == ([0, 1, 2], 1)
        stats = model.stats()
    assert (stats.calls, stats.errors, stats.queued, stats.running) == (25, 3, 0, 0)
    assert (stats.restarts, stats.running_for, stats.running_method) == (0, 0, None)
    counts = {name: (each.calls, each.errors) for name, each in stats.latencies.items()}
    failures = dict.fromkeys(("<other>", "aevaluate", "evaluate"), (1, 1))
    assert counts == {**failures, "count": (1, 0), "sleep": (20, 0), "soon": (1, 0)}
    sleep = stats.latencies["sleep"]
    assert 0.002 <= sleep.p50 <= sleep.p90 <= sleep.p99 <= sleep.max
    assert sleep.p99 >= 0.04


def test_percentiles_are_right_to_within_a_fifth():
    board = Board.private(Terms(replicas=2))
    for number in range(1, 1001):
        gauge = board.gauges[number % 2]
        gauge.count(gauge.row_of(b"run"), number / 1000, False)
    run = stats_of(board).latencies["run"]
    assert [run.p50, run.p90, run.p99, run.max] == pytest.approx([0.5, 0.9, 0.99, 1], rel=0.19)


def test_more_methods_than_rows_are_still_counted():
    many = type("Many", (), {f"method{n}": lambda self: None for n in range(100)})
    with hal.Server(many(), "model").start(), hal.connect("model") as client:
        for number in range(100):
            client.call(f"method{number}")
        assert (client.stats().calls, client.stats().latencies["<other>"].calls) == (100, 37)


def test_counts_outlast_a_restart(spawn):
    model = spawn(Model, restart=True)
    model.call("pid")
    model.submit("die").exception()
    model.call("pid")
    stats = model.stats()
    assert (stats.latencies["pid"].calls, stats.calls, stats.errors, stats.restarts) == (2, 3, 1, 1)


@EVERY_WAY
@pytest.mark.parametrize("most", [0, 30])
def test_a_call_too_many_is_refused_at_once_and_never_runs(way, most, tmp_path):
    with endpoint_of(way, max_queued=most) as model:
        running = occupy(model, tmp_path)
        waiting = [model.submit("keep", n) for n in range(most)]
        for call in (model.call, model.submit):
            with pytest.raises(hal.OverloadedError, match=f"{most} are waiting.*max_queued"):
                call("keep", "refused")
        assert model.ping() > 0
        if waiting:
            assert waiting.pop().cancel()
            waiting.append(model.submit("keep", most - 1))
        for number in range(len(running)):
            (tmp_path / str(number) / "go").touch()
        assert [future.exception() for future in running + waiting] == [None] * (
            most + len(running)
        )
        assert sorted(n for kept in model.broadcast("all_kept") for n in kept) == list(range(most))
        assert [model.call("echo", n) for n in range(200)] == list(range(200))


def test_the_limit_is_on_all_clients_together_and_a_dead_ones_calls_do_not_count(tmp_path):
    code = """
        client = hal.connect("model")
        futures = [client.submit("pid") for _ in range(3)]
        print("ready", flush=True)
        time.sleep(600)
    """
    with endpoint_of("server", max_queued=3) as model:
        started(model, "hog", tmp_path)
        with background_python(code) as process:
            assert process.stdout.readline() == "ready\n"
            with pytest.raises(hal.OverloadedError), hal.connect("model") as late:
                late.call("pid")
        assert not model.submit("pid").done()


def test_the_unread_replies_of_a_stopped_client_do_not_fill_the_queue(monkeypatch):
    monkeypatch.setattr("hal.ipc.wire.board._SILENT_SECONDS", 0.2)
    code = """
        client = hal.connect("model")
        futures = [client.submit("sleep", 0.05) for _ in range(4)]
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    with endpoint_of("local", max_queued=3) as model, background_python(code):
        wait_until(lambda: (model.stats().calls, model.stats().queued) == (4, 0))
        assert model.call("echo", 1) == 1


def test_an_open_stream_takes_no_place_in_the_queue(spawn):
    model = spawn(Model, max_queued=0)
    with model.call("count"), model.call("count"):
        assert model.call("echo", 1) == 1


def test_with_timeout_is_the_same_worker_with_another_limit():
    patient = hal.spawn(Model, call_timeout=0.1, restart=True).with_timeout(None)
    gc.collect()
    assert (type(patient), patient.call("sleep", 0.3)) == (hal.Worker, 0.3)
    slow, hasty = patient.submit("sleep", 0.5), patient.with_timeout(0.3)
    assert (hasty.call("echo", 1), slow.result()) == (1, 0.5)  # waiting does not count
    with pytest.raises(hal.CallTimeoutError, match=r"0\.3 s"):
        hasty.proxy.sleep(600)
    with pytest.raises(ValueError, match="more than 0"):
        patient.with_timeout(0)
    hasty.close()
    with pytest.raises(hal.ClosedError):
        patient.call("pid")

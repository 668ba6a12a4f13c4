"""Deaths, timeouts, restarts and Ctrl-C."""

import itertools
import os
import random
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.ipc.client import deadlines, upkeep
from support.interrupts import may_be_interrupted
from support.processes import background_python, is_running, run_python, wait_until
from support.service import Service

pytestmark = pytest.mark.core
LINGERING_THREAD = "import threading; threading.Thread(target=time.sleep, args=[600]).start()"


@pytest.mark.parametrize(
    ("call", "message", "returncode"),
    [
        (("segfault",), "SIGSEGV during the call to 'segfault'", -signal.SIGSEGV),
        (("execute", "os._exit(3)"), "exited with code 3", 3),
        (("execute", "raise SystemExit(4)"), "exited with code 4", 4),
        (("execute", f"{LINGERING_THREAD}; raise SystemExit(5)"), "exited with code 5", 5),
    ],
)
def test_a_death_is_named_and_is_final(spawn, call, message, returncode):
    worker = spawn()
    with pytest.raises(hal.WorkerDiedError, match=message) as caught:
        worker.call(*call)
    assert caught.value.returncode == returncode
    for later in (worker.call, worker.submit):
        with pytest.raises(hal.WorkerDiedError, match="restart=True") as caught:
            later("echo", 1)
        assert caught.value.returncode == returncode


def test_a_death_is_noticed_though_a_forked_child_lives_on(spawn, tmp_path):
    record = tmp_path / "child"
    try:
        with pytest.raises(hal.WorkerDiedError, match="SIGSEGV"):
            spawn().call("fork_and_segfault", str(record))
        assert is_running(int(record.read_text()))
    finally:
        os.kill(int(record.read_text()), signal.SIGKILL)


def test_a_death_whose_cause_is_hidden_is_not_called_a_clean_exit():
    code = """
        from support.service import Service
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        error = hal.spawn(Service).submit("segfault").exception()
        print(type(error).__name__, error.returncode)
    """
    assert run_python(code) == "WorkerDiedError None\n"


def test_a_restart_has_the_environment_and_folder_of_the_spawn(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("VISIBLE_DEVICES", "0")
    worker, folder = spawn(restart=True), os.getcwd()
    monkeypatch.setenv("VISIBLE_DEVICES", "1")
    monkeypatch.chdir(tmp_path)
    worker.submit("segfault")
    assert worker.call("evaluate", "os.environ['VISIBLE_DEVICES'], os.getcwd()") == ("0", folder)


@pytest.mark.parametrize(
    ("in_handler", "outcome"),
    [
        ("worker.close()", "answered"),
        ("worker.close(timeout=0)", "ClosedError"),
        ("worker.call('echo', 1)", "RuntimeError"),
    ],
)
def test_a_signal_handler_that_uses_the_worker_mid_call_does_not_deadlock(
    tmp_path, in_handler, outcome
):
    code = f"""
        from support.service import Service
        def handler(*_):
            {in_handler}
            open({str(tmp_path / "go")!r}, "w").close()
        signal.signal(signal.SIGUSR1, handler)
        worker = hal.spawn(Service)
        try:
            steps = "os.kill(os.getppid(), {signal.SIGUSR1:d}) or Service().block(x, 'answered')"
            print(worker.call("evaluate", steps, {str(tmp_path)!r}))
        except Exception as error:
            print(type(error).__name__)
    """
    assert run_python(code) == outcome + "\n"


def test_an_interrupted_call_that_was_still_queued_never_runs(spawn, tmp_path, assert_ctrl_c_ends):
    worker = spawn()
    for _ in range(8):
        worker.submit("block", str(tmp_path))
    assert_ctrl_c_ends(worker.call, "keep", 1)
    (tmp_path / "go").touch()
    assert worker.call("all_kept") == []


def test_a_dead_worker_does_not_bring_sigpipe():
    code = """
        from support.service import Service
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        for size in (1, 100_000):
            worker = hal.spawn(Service)
            os.kill(worker.pid, signal.SIGKILL)
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            print(type(worker.submit("echo", np.ones(size)).exception()).__name__, flush=True)
    """
    with background_python(code) as process:
        assert process.stdout.read().split() == ["WorkerDiedError"] * 2


def test_a_death_fails_every_waiting_call_but_keeps_earlier_answers(spawn):
    worker = spawn()
    answered = [worker.submit("echo", number) for number in range(3)]
    with pytest.raises(hal.WorkerDiedError):  # noqa: PT012
        waiting = [worker.submit("execute", "time.sleep(0.2); os._exit(1)")]
        while True:
            waiting.append(worker.submit("echo", 0))
            time.sleep(0.005)
    assert [future.result() for future in answered] == [0, 1, 2]
    assert {type(future.exception()) for future in waiting} == {hal.WorkerDiedError}


def test_a_restart_runs_the_calls_that_had_not_started_and_none_twice(spawn, tmp_path):
    worker, log = spawn(args=("again",), restart=True), tmp_path / "log"
    first_pid = worker.pid
    futures = [worker.submit("log", str(log), i, crash=i in (3, 4, 5, 6, 20)) for i in range(30)]
    failed = [i for i, future in enumerate(futures) if future.exception() is not None]
    assert failed == [3, 4, 5, 6, 20]
    assert log.read_text().split() == [str(i) for i in range(30)]
    assert worker.call("constructor_arguments") == (("again",), {})
    assert worker.call("pid") == worker.pid != first_pid


@pytest.mark.parametrize("count", [10, 100_000])
def test_a_call_that_is_sent_again_has_its_original_arguments(spawn, tmp_path, count):
    worker, source = spawn(restart=True), np.full(count, 7)
    worker.submit("block", str(tmp_path))
    future = worker.submit("echo", source)
    source[:] = 0
    wait_until((tmp_path / "started").exists)
    os.kill(worker.pid, signal.SIGKILL)
    assert set(future.result()) == {7}


def test_a_worker_killed_while_idle_costs_no_call(spawn):
    worker = spawn(restart=True)
    for number in range(5):
        os.kill(worker.pid, signal.SIGKILL)
        assert worker.call("echo", number) == number


def test_a_reply_sent_just_before_death_is_delivered(spawn):
    worker = spawn()

    class Slow:
        @hal.plugin.hookimpl
        def hal_recv(self):
            wait_until(lambda: not is_running(worker.pid))

    with hal.plugin.wrap(Slow()):
        futures = [worker.submit("full", 100_000, 1), worker.submit("segfault")]
        assert futures[0].result().sum() == 100_000
        assert isinstance(futures[1].exception(), hal.WorkerDiedError)


@pytest.mark.parametrize("failure", ["raise OSError('no model')", "os._exit(1)"])
def test_a_restart_that_fails_is_reported_and_tried_again_later(spawn, tmp_path, failure):
    broken = tmp_path / "broken"

    def factory():
        if broken.exists():
            exec(failure, {"os": os})
        return Service()

    worker = spawn(factory, restart=True)
    broken.touch()
    with pytest.raises(hal.WorkerDiedError, match="SIGSEGV"):
        worker.call("segfault")
    with pytest.raises(hal.WorkerDiedError, match="a fresh one did not start"):
        worker.call("echo", 1)
    broken.unlink()
    assert worker.call("echo", 2) == 2


@pytest.mark.parametrize("blocking", [True, False])
def test_a_timeout_kills_the_worker(spawn, blocking):
    worker = spawn(call_timeout=0.2)
    with pytest.raises(hal.CallTimeoutError, match=r"'sleep' took longer than 0\.2 s"):
        worker.call("sleep", 600) if blocking else worker.submit("sleep", 600).result()
    assert not is_running(worker.pid)
    with pytest.raises(hal.WorkerDiedError, match="timed out"):
        worker.call("echo", 1)


def test_the_result_of_a_call_that_was_all_but_overdue_is_not_kept(spawn, monkeypatch, tmp_path):
    def overdue_only_once(driver, is_shared):
        late = list(driver.calls.in_flight.values())
        if not late or (tmp_path / "go").exists():
            return [], 1.0
        (tmp_path / "go").touch()
        return late, 1.0

    worker = spawn()
    monkeypatch.setattr(deadlines, "overdue", overdue_only_once)
    result = weakref.ref(worker.submit("block", str(tmp_path), np.zeros(1 << 17)).result())
    wait_until(lambda: result() is None)


def test_a_stopped_worker_times_out_and_the_next_call_gets_its_own_answer(spawn):
    worker = spawn(call_timeout=1.5, restart=True)
    os.kill(worker.pid, signal.SIGSTOP)
    futures = [worker.submit("echo", number) for number in range(3)]
    assert isinstance(futures[0].exception(), hal.CallTimeoutError)
    assert [future.result() for future in futures[1:]] == [1, 2]


def test_neither_start_up_nor_queueing_counts_toward_a_timeout(spawn):
    def slow_to_start():
        time.sleep(2.2)
        return Service()

    worker = spawn(slow_to_start, call_timeout=2)
    futures = [worker.submit("sleep", 0.3) for _ in range(8)]
    assert [future.result() for future in futures] == [0.3] * 8


def test_after_ctrl_c_the_late_reply_is_not_taken_for_the_next_calls(spawn, tmp_path):
    worker = spawn()

    def interrupt():
        wait_until((tmp_path / "started").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            worker.call("block", str(tmp_path), "late")
    finally:
        signal.signal(signal.SIGINT, previous)
    thread.join()
    future = worker.submit("echo", "next")
    (tmp_path / "go").touch()
    assert (future.result(), worker.call("echo", "last")) == ("next", "last")


@pytest.mark.parametrize(
    "waiting_in", ["worker.call('sleep', 600)", "hal.spawn(time.sleep, [600])"]
)
def test_ctrl_c_ends_a_program_that_is_waiting(waiting_in):
    code = f"""
        from support.service import Service
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with hal.spawn(Service) as worker:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.7)
                {waiting_in}
            except KeyboardInterrupt:
                pass
        try:
            os.wait()
        except ChildProcessError:
            print("no worker is left")
    """
    with background_python(code) as process:
        assert process.stdout.read() == "no worker is left\n"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("method", ["call", "submit"])
@pytest.mark.parametrize("setting", ["alone", "in new slots", "behind a submit"])
def test_ctrl_c_at_every_step_of_a_call_leaves_the_worker_usable(spawn, method, setting):
    worker, kept = spawn(), []
    for step in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, argument, step=step, events=events):
            if may_be_interrupted(frame, event) and next(events) == step:
                raise KeyboardInterrupt

        if setting == "in new slots":
            inner_of(worker).members[0]._link.shed_slots()
        elif setting == "behind a submit":
            worker.submit("sleep", 0.01)
        sent = np.full(20_000, -1)
        try:
            sys.setprofile(interrupt)
            getattr(worker, method)("echo", sent)
            sys.setprofile(None)
            if next(events) <= step:
                break
        except KeyboardInterrupt:
            pass
        # It must settle with no further call, or a timeout would kill a worker that is idle.
        wait_until(lambda: upkeep.survey(worker._dispatcher.drivers[0]) == (False, False))
        kept = [*kept[-2:], (step, worker.call("echo", np.full(20_000, step)))]
        assert all(set(array) == {number} for number, array in kept)
    assert step > (3 if hal.compiled else 20)  # compiled code runs no handler


def test_random_kills_give_no_wrong_answer_and_run_no_call_twice(spawn, tmp_path):
    worker, log, chance = spawn(restart=True), tmp_path / "log", random.Random(0)
    outcomes, stop = {}, threading.Event()

    def work(thread):
        for number in itertools.count(thread, 3):
            if stop.is_set():
                return
            try:
                outcomes[number] = worker.call("log", str(log), number)
            except hal.WorkerDiedError:
                outcomes[number] = None

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(12):
        pid = worker.call("pid")
        time.sleep(chance.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: worker.pid != pid)
    stop.set()
    for thread in threads:
        thread.join()
    ran = [int(line) for line in log.read_text().split()]
    assert len(ran) == len(set(ran))
    assert all(answer in (number, None) for number, answer in outcomes.items())
    assert {number for number, answer in outcomes.items() if answer is not None} <= set(ran)
    assert list(outcomes.values()).count(None) <= 12

"""A submitted call's future, whose reply the waiting thread may read itself."""

import asyncio
import collections
import concurrent.futures
import os
import signal
import threading
import time

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.ipc.client.supervisor import Supervisor
from hal.ipc.client.upkeep import REST_SECONDS
from hal.plugin import hookimpl, wrap
from support.interrupts import interrupted_runs
from support.processes import run_python, wait_until

pytestmark = [pytest.mark.quick, pytest.mark.core]


class Readers:
    """Counts the replies that each thread reads."""

    def __init__(self):
        self.counts = collections.Counter()

    @hookimpl(wrapper=True)
    def hal_recv(self):
        if (received := (yield)) is not None:
            self.counts[threading.current_thread().name] += 1
        return received


def stand_back(worker):
    def is_resting():
        worker.submit("sleep", 0.001).result()
        time.sleep(0.002)
        return inner_of(worker).members[0].is_resting

    wait_until(is_resting)


@pytest.fixture
def hurried(spawn, monkeypatch):
    """A worker whose supervisor stands back, however slow the machine."""
    nap = Supervisor._nap

    def nap_longer(self, seconds):
        self.is_resting = seconds == REST_SECONDS
        try:
            return nap(self, 2 if self.is_resting else seconds)
        finally:
            self.is_resting = False

    monkeypatch.setattr(Supervisor, "is_resting", False, raising=False)
    monkeypatch.setattr(Supervisor, "_nap", nap_longer)
    monkeypatch.setattr("hal.ipc.client.dispatcher.HURRY_SECONDS", 60)

    def start(**options):
        worker = spawn(**options)
        stand_back(worker)
        return worker

    return start


def test_a_thread_that_keeps_calls_ahead_reads_their_replies_itself(hurried):
    worker = hurried()
    with wrap(readers := Readers()):
        futures = collections.deque(worker.submit("full", 3, n) for n in range(4))
        for number in range(200):
            assert futures.popleft().result().tolist() == [number] * 3
            futures.append(worker.submit("full", 3, number + 4))
    assert readers.counts["MainThread"] > 100


def test_errors_callbacks_and_other_orders_go_through_the_supervisor(hurried):
    worker, threads = hurried(), []
    with pytest.raises(ZeroDivisionError):
        worker.submit("evaluate", "1 / 0").result()
    watched = worker.submit("sleep", 0.05)
    watched.add_done_callback(lambda _: threads.append(threading.current_thread().name))
    assert watched.result() == 0.05
    futures = [worker.submit("echo", number) for number in range(20)]
    assert futures[-1].result() == 19
    assert all(future.done() for future in futures)
    assert worker.call("echo", 1) == 1
    assert threads == ["hal-futures"]


def test_asking_a_finished_future_does_not_keep_the_supervisor_from_the_rest(spawn):
    worker = spawn()
    (first := worker.submit("echo", 1)).result()
    second = worker.submit("sleep", 0.05)
    wait_until(lambda: (first.exception(), first.result(), second.done()) == (None, 1, True))


def test_a_death_reaches_a_thread_that_is_reading_and_later_calls_go_on(hurried):
    worker = hurried(restart=True)
    futures = [worker.submit("segfault"), *(worker.submit("echo", n) for n in range(3))]
    with pytest.raises(hal.WorkerDiedError, match="SIGSEGV"):
        futures[0].result()
    assert [future.result() for future in futures[1:]] == [0, 1, 2]


def test_a_timeout_holds_while_the_supervisor_stands_back(spawn):
    worker = spawn(call_timeout=1)
    for number in range(100):
        assert worker.submit("echo", number).result() == number
    os.kill(worker.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOWAIT)
    future = worker.submit("echo", 0)
    with pytest.raises(TimeoutError):
        future.result(0.01)
    assert isinstance(future.exception(), hal.CallTimeoutError)


def test_an_interrupt_as_a_reply_is_read_costs_that_future_at_most(hurried):
    worker, futures, outcomes = hurried(), [], set()

    def wait_for_the_first():
        futures[0].result()

    def submit_two():
        stand_back(worker)
        futures[:] = worker.submit("full", 3, 1), worker.submit("full", 3, 2)

    submit_two()
    for _ in interrupted_runs(wait_for_the_first):
        error = futures[0].exception(30)
        outcomes.add("lost" if "was lost" in str(error) else tuple(futures[0].result()))
        assert np.array_equal(futures[1].result(30), [2, 2, 2])
        submit_two()
    assert outcomes == {"lost", (1, 1, 1)}


@pytest.mark.parametrize(
    "in_handler",
    ["worker.call('echo', 1)", "worker.submit('echo', 1).result()", "worker.close(60)"],
)
def test_a_signal_handler_may_use_the_worker_during_a_long_wait_for_a_future(tmp_path, in_handler):
    code = f"""
        import threading
        from support.processes import wait_until
        from support.service import Service
        def handler(*_):
            open({str(tmp_path / "go")!r}, "w").close()
            {in_handler}
            print("handled")
        def interrupt():
            wait_until(lambda: worker._dispatcher.drivers[0].calls.watched and future._latch)
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handler)
        worker = hal.spawn(Service)
        future = worker.submit("block", {str(tmp_path)!r}, "answered")
        threading.Thread(target=interrupt).start()
        print(future.result())
    """
    assert run_python(code) == "handled\nanswered\n"


def test_a_wait_that_would_be_for_its_own_thread_is_refused(hurried):
    class Handler:
        @hookimpl
        def hal_recv(self):
            if threading.current_thread() is threading.main_thread() and not futures[1].done():
                with pytest.raises(RuntimeError, match="A signal handler or finalizer") as caught:
                    futures[1].result()
                refusals.append(caught)

    def is_refused():  # unless the supervisor has read the replies
        futures[:] = worker.submit("sleep", 0.01), worker.submit("echo", 2)
        with wrap(Handler()):
            assert [future.result() for future in futures] == [0.01, 2]
        return refusals

    worker, futures, refusals = hurried(), [], []
    wait_until(is_refused)


def test_a_handlers_exception_as_queued_calls_are_sent_reaches_its_thread(hurried):
    class Handler:
        @hookimpl
        def hal_send(self):
            if threading.current_thread() is threading.main_thread():
                raise TimeoutError("the alarm")

    def is_raised():  # unless the supervisor has sent the calls
        futures = [worker.submit("sleep", 0.1), *(worker.submit("echo", n) for n in range(20))]
        try:
            with wrap(Handler()):
                futures[-1].exception()
            return False
        except TimeoutError:
            return True
        finally:
            assert [future.result() for future in futures] == [0.1, *range(20)]

    worker = hurried()
    wait_until(is_raised)


def test_a_future_that_an_interrupted_wait_left_locked_does_not_stop_the_worker(spawn, tmp_path):
    worker = spawn()
    future = worker.submit("block", str(tmp_path))
    with concurrent.futures._base._AcquireFutures([future]):
        (tmp_path / "go").touch()
        assert worker.call("echo", 1) == 1
    assert future.result() is None


def test_awaiting_a_stop_iteration_raises_and_a_cancelled_wait_cancels_the_call(spawn, tmp_path):
    worker = spawn()

    async def main():
        with pytest.raises(RuntimeError, match="StopIteration"):
            await worker.submit("evaluate", "next(iter(()))")
        *_, queued, other = (worker.submit("block", str(tmp_path)) for _ in range(12))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(queued, 0.01)
        assert (queued.cancelled(), other.cancel()) == (True, True)
        with pytest.raises(asyncio.CancelledError):
            await other

    asyncio.run(asyncio.wait_for(main(), 30))

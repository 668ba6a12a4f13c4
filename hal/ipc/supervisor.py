"""The thread that owns a worker: it starts it, completes its futures, and buries or replaces it."""

import atexit
import copy
import os
import threading
import time
from concurrent.futures import Future
from typing import Any

from hal.errors import CallTimeoutError, ClosedError, HalError, WorkerDiedError
from hal.ipc.calls import Call, failure_of
from hal.ipc.client import Client, Outcomes
from hal.ipc.link import RESULT, START, Link
from hal.ipc.message import Message
from hal.ipc.process import Process

#: How often a busy supervisor looks whether it has been told to stop. An idle one sleeps.
_SLICE_SECONDS = 0.05
#: For a worker that has been hung up on to run its exit handlers.
_EXIT_GRACE_SECONDS = 5.0
#: For a worker that has itself hung up to finish exiting, so that its exit code is known.
_DEATH_GRACE_SECONDS = 1.0
#: For calls still running when the interpreter exits.
_SHUTDOWN_GRACE_SECONDS = 1.0
#: Workers in a row that may die without starting a call, before the waiting calls fail.
_MOST_FRUITLESS_STARTS = 3
_NO_RESTART = "Spawn another, or pass restart=True to have that done for you."

_running: set["Supervisor"] = set()


class Supervisor:
    def __init__(self, recipe: Message, timeout: float, restart: bool) -> None:
        self.client = Client(timeout, self._wait)
        self.pid = 0
        self._recipe: Message | None = recipe
        self._restart = restart
        self._process: Process | None = None
        self._link: Link | None = None
        self._fruitless_starts = 0
        self._closing = False
        self._aborted = False
        self._ready: Future[None] = Future()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hal-supervisor", daemon=True)

    # For any thread

    def start(self) -> None:
        """Return once the worker's object has been made."""
        try:
            self._thread.start()
            self._ready.result()
        except BaseException:
            self.close(0)
            raise

    def begin_close(self) -> None:
        """Take no more calls, and stop once those taken are done. Takes no lock."""
        if self in _running:
            self.client.refusal = _closed
        self._closing = True
        self.client.wake.put(None)

    def close(self, timeout: float | None) -> None:
        self.begin_close()
        if self._thread.ident in (None, threading.get_ident()):
            return
        try:
            self._finished.wait(timeout)
        finally:
            if not self._finished.is_set():
                self._aborted = True
                if (process := self._process) is not None:
                    process.kill()
                self._finished.wait()

    def _wait(self, future: Future[Any]) -> Any:
        # A done callback runs in this very thread, so a call from one must keep things moving.
        if threading.current_thread() is self._thread:
            while not future.done() and self._step():
                pass
        return future.result()

    # In the supervisor's thread

    def _run(self) -> None:
        _running.add(self)
        try:
            self._start_worker()
            self._ready.set_result(None)
            while self._step():
                pass
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)
        finally:
            try:
                self._stop()
            finally:
                _running.discard(self)
                self._finished.set()

    def _step(self) -> bool:
        """Do the next thing, or wait for it. Return False when there never will be one."""
        client = self.client
        closing = self._closing  # read first: no call is taken after it is set
        busy, awaited = client.survey()
        if closing and not awaited:
            return False
        if self._aborted and busy:
            self._stop()
        elif self._link is None and self._restart and (busy or self._process is not None):
            self._replace_worker()
        elif busy:
            _settle(client.send_queued())
            self._read_reply()
        else:
            client.wake.get()
        return True

    def _read_reply(self) -> None:
        link, left = self._link, self.client.time_left()
        if link is None or left is None:
            return
        try:
            reply = link.receive(max(0.0, min(left, _SLICE_SECONDS)))
        except HalError:
            if self._aborted:
                self._stop()
            else:
                self._bury(overdue=False)
            return
        if reply is not None:
            _settle(self.client.answered(reply))
        elif left <= 0:
            self._bury(overdue=True)

    def _start_worker(self) -> None:
        assert self._recipe is not None
        process = self._process or self._launch()
        link = None
        try:
            while (link := process.accept(_SLICE_SECONDS)) is None:
                self._check_still_wanted()
            try:
                link.send(START, 0, b"", self._recipe, link.write(self._recipe))
                while (reply := link.receive(_SLICE_SECONDS)) is None:
                    self._check_still_wanted()
            except ClosedError:
                self._check_still_wanted()
                process.end(_DEATH_GRACE_SECONDS)
                raise process.died("while starting") from None
            if reply[0] != RESULT:
                raise failure_of(reply)
        except BaseException as error:
            if link is not None:
                link.close()
            process.end(
                0 if link is None or isinstance(error, ClosedError) else _DEATH_GRACE_SECONDS
            )
            self._process = None
            raise
        if not self._restart:
            self._recipe = None
        self._link = link
        self.client.connect(link)

    def _launch(self) -> Process:
        self._process = process = Process()
        self.pid = process.pid
        return process

    def _check_still_wanted(self) -> None:
        if self._aborted or (self._closing and not self.client.survey()[1]):
            raise _closed()

    def _replace_worker(self) -> None:
        try:
            self._start_worker()
        except Exception as error:
            self._fruitless_starts += 1
            retry = self._fruitless_starts < _MOST_FRUITLESS_STARTS
            if not self._aborted and not (retry and isinstance(error, WorkerDiedError)):
                self._fruitless_starts = 0
                _settle([(call, _not_replaced(error)) for call in self.client.take_queued()])

    def _bury(self, overdue: bool) -> None:
        link, process, client = self._link, self._process, self.client
        assert link is not None
        assert process is not None
        oldest = client.oldest()
        process.end(0 if overdue else _DEATH_GRACE_SECONDS)
        self._link = self._process = None
        outcomes, unanswered = client.disconnect(link)
        worked = link.peer_has_read > 1 or any(call.started() for call in unanswered)
        self._fruitless_starts = 0 if worked else self._fruitless_starts + 1
        link.close()

        spared = []
        for call in unanswered:
            if overdue and call is oldest:
                outcomes.append((call, self._timed_out(call, process)))
            elif call.started():
                outcomes.append((call, self._died(process, f"during {call}")))
            else:
                spared.append(call)
        if self._restart and self._fruitless_starts < _MOST_FRUITLESS_STARTS:
            client.requeue(spared)
            try:
                self._launch()  # before anybody hears of the death and asks for `pid`
            except HalError:
                pass  # tried again, and reported, when a call needs it
        else:
            when = "after a call timed out" if overdue else "before this call"
            death = self._died(process, when)
            if not self._restart and not self._closing:
                client.refusal = lambda: copy.copy(death)
            self._fruitless_starts = 0
            outcomes += [(call, copy.copy(death)) for call in spared + client.take_queued()]
        _settle(outcomes)

    def _died(self, process: Process, when: str) -> WorkerDiedError:
        remedy = "Later calls go to a fresh worker." if self._restart else _NO_RESTART
        return process.died(when, remedy)

    def _timed_out(self, call: Call, process: Process) -> CallTimeoutError:
        return CallTimeoutError(
            f"Worker {process.pid} was killed, since {call} took longer than "
            f"{self.client.timeout:g} s. If it needs more time, raise call_timeout."
        )

    def _stop(self) -> None:
        link, process, client = self._link, self._process, self.client
        self._link = self._process = self._recipe = None
        self._restart = False
        client.refusal = _closed
        outcomes: Outcomes = []
        unanswered: list[Call] = []
        if link is not None:
            outcomes, unanswered = client.disconnect(link)
            link.close()
        if process is not None:
            self._process = process  # for `close` to kill, if it loses patience
            process.end(_EXIT_GRACE_SECONDS if link is not None and not unanswered else 0)
            self._process = None
        for call in unanswered + client.take_queued():
            outcomes.append((call, ClosedError(f"The worker was closed before {call} ended.")))
        _settle(outcomes)

    def _disown(self) -> None:
        self.client.disown(_inherited)
        if self._process is not None:
            self._process.disown()
        self._link = self._process = None
        self._finished = threading.Event()
        self._finished.set()


def _settle(outcomes: Outcomes) -> None:
    for call, outcome in outcomes:
        call.settle(outcome)


def _closed() -> ClosedError:
    return ClosedError("The worker has been closed. Spawn another.")


def _inherited() -> ClosedError:
    return ClosedError(
        "A worker answers only the process that spawned it, and this is a fork of that process. "
        "Spawn one here."
    )


def _not_replaced(cause: Exception) -> WorkerDiedError:
    error = WorkerDiedError(
        f"The worker died, and a fresh one did not start: {type(cause).__name__}: {cause} "
        "(the next call will try again)."
    )
    error.__cause__ = cause
    return error


@atexit.register
def _close_all() -> None:
    supervisors = list(_running)
    for supervisor in supervisors:
        supervisor.begin_close()
    deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
    for supervisor in supervisors:
        awaited = supervisor.client.survey()[1]
        supervisor.close(max(0.0, deadline - time.monotonic()) if awaited else None)


def _disown_all() -> None:
    for supervisor in _running:
        supervisor._disown()
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)

"""The thread that owns a worker: it starts it, reads its replies, and buries or replaces it."""

import atexit
import copy
import os
import threading
import time
from queue import Empty, SimpleQueue

from hal._futures import Completer
from hal.errors import CallTimeoutError, ClosedError, HalError, WorkerDiedError
from hal.ipc.calls import Call, failure_of
from hal.ipc.client import Client, Outcomes
from hal.ipc.link import CALL, RESULT, START, Link, failed
from hal.ipc.message import Message
from hal.ipc.process import Process, Surroundings

#: How often a busy supervisor looks whether it has been told to stop. An idle one sleeps.
_SLICE_SECONDS = 0.05
#: For a worker that has been hung up on to run its exit handlers.
_EXIT_GRACE_SECONDS = 5.0
#: For a worker that has itself hung up to finish exiting, so that its exit code is known.
_DEATH_GRACE_SECONDS = 1.0
#: For calls still running when the interpreter exits.
_SHUTDOWN_GRACE_SECONDS = 1.0
#: For done callbacks, when `close` has a timeout.
_CALLBACK_GRACE_SECONDS = 1.0
#: After so long with no call, slots of more than this size in all are given back.
_IDLE_SECONDS = 10.0
_IDLE_SLOT_BYTES = 16 << 20
#: Workers in a row that may die without starting a call, before the waiting calls fail.
_MOST_FRUITLESS_STARTS = 3
_NO_RESTART = "Spawn another, or pass restart=True to have that done for you."

_running: set["Supervisor"] = set()


class Supervisor:
    def __init__(self, recipe: Message, timeout: float, restart: bool) -> None:
        self.client = Client(timeout)
        self.pid = 0
        self._recipe: Message | None = recipe
        self._restart = restart
        self._process: Process | None = None
        self._link: Link | None = None
        self._fruitless_starts = 0
        self._closing = False
        self._aborted = False
        self._surroundings = Surroundings()
        self._completer = Completer()
        self._ready: SimpleQueue[BaseException | None] = SimpleQueue()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hal-supervisor", daemon=True)

    # For any thread

    def start(self) -> None:
        """Return once the worker's object has been made."""
        try:
            self._thread.start()
            if (error := self._ready.get()) is not None:
                raise error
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
        if self._thread.ident in (None, threading.get_ident()) or self.client.is_reentered():
            # Waiting would be waiting for this very thread.
            if timeout is not None:
                self._abort()
            return
        try:
            self._finished.wait(timeout)
        finally:
            if not self._finished.is_set():
                self._abort()
                self._finished.wait()
        self._completer.wait(None if timeout is None else _CALLBACK_GRACE_SECONDS)

    def close_soon(self, patience: float) -> None:
        """Give calls `patience` seconds, or an idle worker the time that it needs to exit."""
        busy = self.client.is_reentered() or self.client.survey()[1]
        self.close(patience if busy else _EXIT_GRACE_SECONDS)

    def _abort(self) -> None:
        self._aborted = True
        if (process := self._process) is not None:
            process.kill()

    # In the supervisor's thread

    def _run(self) -> None:
        _running.add(self)
        try:
            try:
                self._completer.start()
                self._start_worker()
            except BaseException as error:
                self._ready.put(error)
                return
            self._ready.put(None)
            while self._step():
                pass
        finally:
            try:
                self._stop()
            finally:
                self._completer.stop()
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
            self._settle(client.send_queued())
            self._read_reply()
        else:
            self._rest()
        return True

    def _rest(self) -> None:
        bulky = self._link is not None and self._link.slot_bytes() > _IDLE_SLOT_BYTES
        start = time.monotonic()
        try:
            self.client.wake.get(timeout=_IDLE_SECONDS if bulky else None)
        except Empty:
            self.client.shed_slots(unless_since=start)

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
            self._settle(self.client.answered(reply))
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
        self._process = process = Process(self._surroundings)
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
                self._settle(
                    [(call, failed(_not_replaced(error))) for call in self.client.take_queued()]
                )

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
                outcomes.append((call, failed(self._timed_out(call, process))))
            elif call.started():
                outcomes.append((call, failed(self._died(process, f"during {call}"))))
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
            outcomes += [(call, failed(copy.copy(death))) for call in spared + client.take_queued()]
        self._settle(outcomes)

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
            idle = link is not None and all(call.kind != CALL for call in unanswered)
            process.end(_EXIT_GRACE_SECONDS if idle else 0)
            self._process = None
        for call in unanswered + client.take_queued():
            error = ClosedError(f"The worker was closed before {call} ended.")
            outcomes.append((call, failed(error)))
        self._settle(outcomes)

    def _settle(self, outcomes: Outcomes) -> None:
        for call, outcome in outcomes:
            call.settle(outcome, self._completer)

    def _disown(self) -> None:
        self.client.disown(_inherited)
        if self._process is not None:
            self._process.disown()
        self._link = self._process = None
        self._completer, self._finished = Completer(), threading.Event()
        self._finished.set()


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
        supervisor.close_soon(max(0.0, deadline - time.monotonic()))


def _disown_all() -> None:
    for supervisor in _running:
        supervisor._disown()
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)

"""The supervisor of a worker: it starts the process, and buries or replaces it."""

import copy
import logging

from hal.errors import CallTimeoutError, ClosedError, HalError, WorkerDiedError
from hal.ipc.calls import Call, failure_of
from hal.ipc.client import Client
from hal.ipc.link import RESULT, START, Link, failed
from hal.ipc.message import Message
from hal.ipc.process import Process, Surroundings
from hal.ipc.supervisor import EXIT_GRACE_SECONDS, SLICE_SECONDS, Supervisor

_log = logging.getLogger("hal")
#: For a worker that has itself hung up to finish exiting, so that its exit code is known.
_DEATH_GRACE_SECONDS = 1.0
#: Workers in a row that may die without starting a call, before the waiting calls fail.
_MOST_FRUITLESS_STARTS = 3
_NO_RESTART = "Spawn another, or pass restart=True to have that done for you."


class Parent(Supervisor):
    closed_text = "The worker has been closed. Spawn another."

    def __init__(self, recipe: Message, timeout: float, restart: bool) -> None:
        super().__init__(Client(timeout, is_shared=False))
        self._recipe: Message | None = recipe
        self._restart = restart
        self._process: Process | None = None
        self._fruitless_starts = 0
        self._surroundings = Surroundings()

    def _abort(self) -> None:
        super()._abort()
        if (process := self._process) is not None:
            process.kill()

    def _mend(self, busy: bool) -> bool:
        if is_wanted := self._restart and (busy or self._process is not None):
            self._replace_worker()
        return is_wanted

    def _read_reply(self, link: Link) -> None:
        left = self.client.time_left()
        if left is not None and not self._receive(link, min(left, SLICE_SECONDS)) and left <= 0:
            self._bury(overdue=True)

    def _lose(self, link: Link, error: HalError) -> None:
        self._bury(overdue=False)

    def _end(self, is_idle: bool, unanswered: list[Call]) -> None:
        self._restart, self._recipe = False, None
        if self._process is not None:  # which `close` may kill meanwhile, if it loses patience
            self._process.end(EXIT_GRACE_SECONDS if is_idle else 0)
            self._process = None

    def _disown(self) -> None:
        super()._disown()
        if self._process is not None:
            self._process.disown()
        self._process = None

    def _open(self) -> None:
        assert self._recipe is not None
        process = self._process or self._launch()
        link = None
        try:
            while (link := process.accept(SLICE_SECONDS)) is None:
                self._check_still_wanted()
            try:
                link.send(START, 0, b"", self._recipe, link.write(self._recipe))
                while (reply := link.receive(SLICE_SECONDS)) is None:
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
        self._adopt(link)

    def _launch(self) -> Process:
        self._process = process = Process(self._surroundings)
        self.pid = process.pid
        return process

    def _check_still_wanted(self) -> None:
        if self._aborted or (self._closing and not self.client.survey()[1]):
            raise self._closed()

    def _replace_worker(self) -> None:
        try:
            self._open()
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
            # Unless a call fails for it, nobody else hears that the worker's state is lost.
            level = logging.INFO if len(spared) < len(unanswered) else logging.WARNING
            _log.log(level, "%s", process.died("and is being restarted", "Its state is lost."))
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
        link.ledger.close()

    def _died(self, process: Process, when: str) -> WorkerDiedError:
        remedy = "Later calls go to a fresh worker." if self._restart else _NO_RESTART
        return process.died(when, remedy)

    def _timed_out(self, call: Call, process: Process) -> CallTimeoutError:
        return CallTimeoutError(
            f"Worker {process.pid} was killed, since {call} took longer than "
            f"{self.client.timeout:g} s. If it needs more time, raise call_timeout."
        )


def _not_replaced(cause: Exception) -> WorkerDiedError:
    error = WorkerDiedError(
        f"The worker died, and a fresh one did not start: {type(cause).__name__}: {cause} "
        "(the next call will try again)."
    )
    error.__cause__ = cause
    return error

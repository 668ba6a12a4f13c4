"""The supervisor of a worker: it starts the process, and buries or replaces it."""

import copy
import logging

from hal._native import Packed
from hal.errors import CallTimeoutError, ClosedError, HalError, WorkerDiedError
from hal.ipc.client.driver import SLICE_SECONDS, Driver
from hal.ipc.client.process import Process, Surroundings
from hal.ipc.client.state import Call
from hal.ipc.client.supervisor import EXIT_GRACE_SECONDS, Supervisor
from hal.ipc.client.text import failure_of
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire.signals import RESULT, START

_log = logging.getLogger("hal")
#: For a worker that has itself hung up to finish exiting, so that its exit code is known.
_DEATH_GRACE_SECONDS = 1.0
#: Workers in a row that may die without starting a call, before the waiting calls fail.
_MOST_FRUITLESS_STARTS = 3
_NO_RESTART = "Spawn another, or pass restart=True to have that done for you."


class Parent(Supervisor):
    closed_text = "The worker has been closed. Spawn another."

    def __init__(self, recipe: Packed, timeout: float, restart: bool) -> None:
        super().__init__(Driver(timeout, is_shared=False))
        self._recipe: Packed | None = recipe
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

    def _expire(self) -> float:
        return self.driver.time_left()

    def _end(self, is_idle: bool, begun: list[Call]) -> None:
        self._restart, self._recipe = False, None
        if self._process is not None:  # which `close` may kill meanwhile, if it loses patience
            self._process.end(EXIT_GRACE_SECONDS if is_idle else 0)
            self._process = None

    def disown(self) -> None:
        super().disown()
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
                link.send(START, 0, b"", link.write(self._recipe, None, ()))
                while (reply := link.receive(SLICE_SECONDS)) is None:
                    self._check_still_wanted()
            except ClosedError:
                self._check_still_wanted()
                process.end(_DEATH_GRACE_SECONDS)
                raise process.died("while starting") from None
            if reply.kind != RESULT:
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
        if self._aborted or (self._closing and not self.driver.survey()[1]):
            raise self._closed()

    def _replace_worker(self) -> None:
        try:
            self._open()
        except Exception as error:
            self._fruitless_starts += 1
            retry = self._fruitless_starts < _MOST_FRUITLESS_STARTS
            if not self._aborted and not (retry and isinstance(error, WorkerDiedError)):
                self._fruitless_starts = 0
                failure = error
                self.driver.fail(self.driver.queued(), lambda _: _not_replaced(failure))

    def _lose(self, link: ReferenceLink, error: HalError | None) -> None:
        process, driver = self._process, self.driver
        assert process is not None
        overdue = driver.oldest() if error is None else None
        process.end(0 if error is None else _DEATH_GRACE_SECONDS)
        self._process = None
        begun = driver.disconnect()
        self._fruitless_starts = 0 if begun or link.peer_seen > 1 else self._fruitless_starts + 1
        link.close()

        death = self._died(process, "after a call timed out" if overdue else "before this call")
        if is_replaced := self._restart and self._fruitless_starts < _MOST_FRUITLESS_STARTS:
            # Unless a call fails for it, nobody else hears that the worker's state is lost.
            level = logging.INFO if begun or overdue else logging.WARNING
            _log.log(level, "%s", process.died("and is being restarted", "Its state is lost."))
            try:
                self._launch()  # before anybody hears of the death and asks for `pid`
            except HalError:
                pass  # tried again, and reported, when a call needs it
        else:
            if not self._restart and not self._closing:
                driver.refusal = lambda: copy.copy(death)
            self._fruitless_starts = 0
        if overdue is not None:
            driver.fail([overdue], lambda call: self._timed_out(call, process))
        driver.fail(begun, lambda call: self._died(process, f"during {call}"))
        if not is_replaced:
            driver.fail(driver.queued(), lambda _: copy.copy(death))
        link.ledger.close()

    def _died(self, process: Process, when: str) -> WorkerDiedError:
        remedy = "Later calls go to a fresh worker." if self._restart else _NO_RESTART
        return process.died(when, remedy)

    def _timed_out(self, call: Call, process: Process) -> CallTimeoutError:
        return CallTimeoutError(
            f"Worker {process.pid} was killed, since {call} took longer than "
            f"{self.driver.timeout:g} s. If it needs more time, raise call_timeout."
        )


def _not_replaced(cause: Exception) -> WorkerDiedError:
    error = WorkerDiedError(
        f"The worker died, and a fresh one did not start: {type(cause).__name__}: {cause} "
        "(the next call will try again)."
    )
    error.__cause__ = cause
    return error

"""The supervisor of a worker: it starts the process, and buries or replaces it."""

import contextlib
import copy
import logging
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hal.errors import CallTimeoutError, ClosedError, HalError, WorkerDiedError
from hal.ipc.client import deadlines, upkeep
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.driver import SLICE_SECONDS
from hal.ipc.client.process import Process, Surroundings
from hal.ipc.client.state import Call
from hal.ipc.client.supervisor import EXIT_GRACE_SECONDS, Supervisor
from hal.ipc.client.text import failure_of
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.references.leaves import Exported, packers
from hal.ipc.wire import dials
from hal.ipc.wire.board import Board, note_death
from hal.ipc.wire.link import Received, failed
from hal.ipc.wire.signals import RESULT, START

_log = logging.getLogger("hal")
#: For a worker that has itself hung up to finish exiting, so that its exit code is known.
_DEATH_GRACE_SECONDS = 1.0
#: Workers in a row that may die without starting a call, before the waiting calls fail.
_MOST_FRUITLESS_STARTS = 3
_NO_RESTART = "Spawn another, or pass restart=True to have that done for you."


class Plan(NamedTuple):
    """How to start a worker."""

    recipe: Any
    surroundings: Surroundings
    restart: bool
    start_timeout: float = math.inf


class Parent(Supervisor):
    closed_text = "The worker has been closed. Spawn another."

    def __init__(self, dispatcher: Dispatcher, board: Board, index: int, plan: Plan) -> None:
        super().__init__(dispatcher, board, index)
        self._recipe, self._surroundings, self._restart, self._start_timeout = plan
        self._process: Process | None = None
        self._fruitless_starts = 0
        #: Where its process's comings and goings are shown.
        self._gauge = self.driver.gauge
        #: The call for which it is about to be killed, unless the reply comes first.
        self._overdue: weakref.ref[Call] | None = None

    def _abort(self) -> None:
        super()._abort()
        if (process := self._process) is not None:
            process.kill()

    def _mend(self, busy: bool) -> bool:
        if is_wanted := self._restart and (busy or self._process is not None):
            self._replace_worker()
        return is_wanted

    def _expire(self) -> float:
        late, left = deadlines.overdue(self.driver, is_shared=False)
        for call in late:
            slot = call.slot
            if call.grace or slot is None or not slot.envelope.is_gentle:
                self._overdue = weakref.ref(call)
                return 0
            overrun = time.monotonic() - (slot.envelope.since or math.inf) - call.timeout
            call.grace = max(overrun, 0) + deadlines.GRACE_SECONDS
            self.dispatcher.give_up(call, failed(self._cancelled(call)))
        return min(left, deadlines.GRACE_SECONDS) if late else left

    def _end(self, is_idle: bool, begun: list[Call]) -> None:
        self._restart, self._recipe = False, None
        if self._process is not None:  # which `close` may kill meanwhile, if it loses patience
            self._process.end(EXIT_GRACE_SECONDS if is_idle else 0)
            self._process = None
        note_death(self._gauge)

    def disown(self) -> None:
        super().disown()
        self._process = None

    def _open(self) -> None:
        process = self._process or self._launch()
        deadline, link = time.monotonic() + self._start_timeout, None
        try:
            while (link := process.accept(SLICE_SECONDS)) is None:
                self._check_still_wanted(deadline)
            try:
                reply = self._construct(link, deadline)
            except _HungUpError:
                self._check_still_wanted(math.inf)
                process.end(_DEATH_GRACE_SECONDS)
                raise process.died("while starting") from None
            if reply.kind != RESULT:
                raise failure_of(reply, True)
        except BaseException as error:
            if link is not None:
                link.close()
            is_cut_short = link is None or isinstance(error, CallTimeoutError | ClosedError)
            process.end(0 if is_cut_short else _DEATH_GRACE_SECONDS)
            if link is not None:
                link.ledger.close()
            self._process = None
            raise
        if not self._restart:
            self._recipe = None
        self._adopt(link)

    def _adopt(self, link: ReferenceLink) -> None:
        super()._adopt(link)
        self._gauge.put(dials.HAS_FAILED, False)
        self._gauge.put(dials.IS_READY, True)

    def _construct(self, link: ReferenceLink, deadline: float) -> Received:
        """Tensors among the arguments are lent for as long as the constructor runs."""
        board, reply = self.driver.board, None
        assert board.export is not None
        place = Exported(board.export), board.nbytes, self._index
        packed = packers[False].pack((self._recipe, place), "args", ())
        references = packed.references
        try:
            if references is not None:
                references.hand_over(True, by_event=True)
            slot = link.write(packed, references, ())
            with _hanging_up():
                link.send(START, 0, b"", slot)
            while reply is None:
                self._check_still_wanted(deadline)
                with _hanging_up():
                    reply = link.receive(SLICE_SECONDS)
            return reply
        finally:
            if references is not None:
                if reply is None and self._process is not None:
                    self._process.end(0)  # before anybody else may use the tensors
                references.take_back(is_returned=reply is not None)

    def _launch(self) -> Process:
        self._process = process = Process(self._surroundings)
        self._gauge.add(dials.RESTARTS, bool(self.pid))
        self._gauge.put(dials.PID, process.pid)
        self.pid = process.pid
        return process

    def _check_still_wanted(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise CallTimeoutError(
                f"Worker {self.pid} was killed, since it took longer than "
                f"{self._start_timeout:g} s to start. If it needs more time, raise start_timeout."
            )
        self._tend()
        if self._aborted or (self._closing and not upkeep.survey(self.driver)[1]):
            raise self._closed()

    def _replace_worker(self) -> None:
        try:
            self._open()
        except Exception as error:
            if not self._aborted:
                self._note_failed_start(error)

    def _note_failed_start(self, error: Exception) -> None:
        self._fruitless_starts += 1
        may_retry = self._fruitless_starts < _MOST_FRUITLESS_STARTS
        if not (may_retry and isinstance(error, WorkerDiedError)):
            self._fruitless_starts = 0
            self._fail_waiting(lambda _: self._not_replaced(error))

    def _lose(self, link: ReferenceLink, error: HalError | None) -> None:
        process, driver = self._process, self.driver
        assert process is not None
        overdue = self._overdue() if self._overdue and error is None else None
        self._gauge.put(dials.IS_READY, False)
        process.end(0 if error is None else _DEATH_GRACE_SECONDS)
        self._process = None
        note_death(self._gauge)
        begun = upkeep.disconnect(driver)
        self._fruitless_starts = 0 if begun or link.peer_seen > 1 else self._fruitless_starts + 1
        link.close()

        death = self._died(process, "before this call" if error else "after a call timed out")
        is_heard = self._is_heard(error is None or bool(begun))
        if not (is_replaced := self._restart and self._succeed(process, is_heard)):
            if not self._restart and not self._closing:
                driver.refusal = lambda: copy.copy(death)
            self._fruitless_starts = 0
        if overdue is not None:
            upkeep.fail(driver, [overdue], lambda call: self._timed_out(call, process))
        upkeep.fail(driver, begun, lambda call: self._died_during(process, call))
        if not is_replaced:
            self._fail_waiting(lambda _: copy.copy(death))
        link.ledger.close()

    def _is_heard(self, has_failed_a_call: bool) -> bool:
        """Does the program learn of a death without the log?"""
        return has_failed_a_call

    def _succeed(self, process: Process, is_heard: bool) -> bool:
        """See to a dead worker's successor, and say whether the waiting calls are kept for it."""
        if self._fruitless_starts >= _MOST_FRUITLESS_STARTS:
            return False
        # Unless a call fails for it, nobody else hears that the worker's state is lost.
        level = logging.INFO if is_heard else logging.WARNING
        _log.log(level, "%s", process.died("and is being restarted", "Its state is lost."))
        self._launch_early()
        return True

    def _launch_early(self) -> None:
        """Before anybody hears of the death and asks for `pid`."""
        with contextlib.suppress(HalError):  # tried again, and reported, when a call needs it
            self._launch()

    def _fail_waiting(self, make_error: Callable[[Call], BaseException]) -> None:
        self._balancer.evacuate()
        super()._fail_waiting(make_error)

    def _died_during(self, process: Process, call: Call) -> WorkerDiedError:
        (error := self._died(process, f"during {call}")).started = True
        return error

    def _died(self, process: Process, when: str) -> WorkerDiedError:
        remedy = "Later calls go to a fresh worker." if self._restart else _NO_RESTART
        return process.died(when, remedy)

    def _timed_out(self, call: Call, process: Process) -> CallTimeoutError:
        return CallTimeoutError(
            f"Worker {process.pid} was killed, since {call} took longer than "
            f"{call.timeout:g} s. If it needs more time, raise call_timeout."
        )

    def _cancelled(self, call: Call) -> CallTimeoutError:
        return CallTimeoutError(
            f"Worker {self.pid} was told to stop {call}, which took longer than "
            f"{call.timeout:g} s. If it needs more time, raise call_timeout."
        )

    def _not_replaced(self, cause: Exception) -> WorkerDiedError:
        error = WorkerDiedError(
            f"The worker died, and a fresh one did not start: {type(cause).__name__}: {cause} "
            "(the next call will try again)."
        )
        error.__cause__ = cause
        return error


class _HungUpError(Exception):
    pass


@contextlib.contextmanager
def _hanging_up() -> Iterator[None]:
    """Tell the link's ClosedError from that of a freed tensor or a closed worker."""
    try:
        yield
    except ClosedError:
        raise _HungUpError from None

"""The supervisor of one worker in a pool."""

from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from hal.errors import CallTimeoutError, WorkerDiedError
from hal.ipc.client import upkeep
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.parent import Parent, Plan
from hal.ipc.client.process import Process
from hal.ipc.client.state import Call
from hal.ipc.client.supervisor import EXIT_GRACE_SECONDS
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire.board import Board, Terms


class TaskDiedError(WorkerDiedError, BrokenProcessPool):
    """Code that was written for ProcessPoolExecutor catches it too, although the pool goes on."""


class NotStartedError(TaskDiedError):
    pass


class Member(Parent):
    """Its worker starts in the background, and is replaced when it dies or has been retired."""

    closed_text = "The executor has been shut down."

    def __init__(self, plan: Plan, timeout: float, on_fresh: Callable[["Member"], None]) -> None:
        """`on_fresh` is called on its thread, whenever a worker has gone or a new one is ready."""
        dispatcher = Dispatcher(timeout, is_shared=False, allow_pickle=True)
        super().__init__(dispatcher, Board.for_workers(Terms()), 0, plan)
        dispatcher.use([self.driver])
        self._on_fresh = on_fresh
        self._is_retired = False
        #: The scheduler's: its unfinished tasks, how many it may have, how many more the worker
        #: may run, and when the last one finished.
        self.tasks: dict[Any, None] = {}
        self.depth, self.allowance, self.finished_at = 1, 0.0, 0.0

    @property
    def is_ready(self) -> bool:
        return self._link is not None

    def retire(self) -> None:
        """Once it has no tasks: let the worker exit, and start another."""
        self._is_retired = True
        self.driver.wake.put(None)

    def _begin(self) -> None:
        self._launch()

    def _adopt(self, link: ReferenceLink) -> None:
        super()._adopt(link)
        self._on_fresh(self)

    def _step(self) -> bool:
        if self._is_retired and not self._closing:
            self._is_retired = False
            self._let_go()
            self._on_fresh(self)
        return super()._step()

    def _let_go(self) -> None:
        link, process, driver = self._link, self._process, self.driver
        if link is None or process is None:
            return
        while pause := upkeep.take_turn(driver, True):
            self._nap(pause)
        self._link = self._process = None
        begun = upkeep.disconnect(driver)
        link.close()
        process.end(EXIT_GRACE_SECONDS)
        upkeep.fail(driver, begun, lambda call: self._died(process, ""))
        upkeep.give_turn_back(driver)
        link.ledger.close()
        self._launch_early()

    def _died(self, process: Process, when: str) -> WorkerDiedError:
        when = "during this task" if when.startswith("during") else "before this task"
        cause = process.died(when, "The executor goes on with a fresh one.")
        (error := TaskDiedError(*cause.args)).returncode = cause.returncode
        return error

    def _timed_out(self, call: Call, process: Process) -> CallTimeoutError:
        return CallTimeoutError(
            f"Worker {process.pid} was killed, since this task took longer than "
            f"{call.timeout:g} s. If it needs more time, raise task_timeout."
        )

    def _not_replaced(self, cause: Exception) -> WorkerDiedError:
        error = NotStartedError(f"A worker did not start: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error

"""Handing tasks to a pool's workers.

Tasks wait in one queue. A worker whose tasks are brief is sent several ahead, and those that it
has not begun are taken back, by their tickets, when another worker could begin them sooner.
It has no thread: whichever thread submits a task, or reads an outcome, hands out the next.
"""

import contextlib
import copy
import itertools
import math
import os
import threading
import time
from collections import deque
from typing import Any

from hal._exiting import Stage, at_exit
from hal._futures import Completer, Pending
from hal._locks import start
from hal._native import Lock
from hal._threads import Latch
from hal.errors import ClosedError, HalError
from hal.ipc.client.futures import CANCELLED
from hal.ipc.client.parent import Plan
from hal.ipc.client.state import Call
from hal.ipc.client.supervisor import start_all
from hal.ipc.client.text import failure_of
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import CALLS_AHEAD, RESULT
from hal.serving.member import Member, NotStartedError
from hal.serving.tasks import outcome_of
from hal.tree.pickling import forget_definitions

#: After a task that took longer than this, the wait for the next is nothing beside it.
_BRIEF_SECONDS = 0.002


class Task(Pending):
    #: While a worker has it.
    member: Member | None = None
    call: Call | None = None
    is_watched = False

    def __init__(self, scheduler: "Scheduler", number: int, work: Any) -> None:
        Pending.__init__(self)
        self._scheduler, self.number = scheduler, number
        #: The method and the arguments of its call, until it has an outcome.
        self.work = work

    def cancel(self) -> bool:
        if not self.done() and self._is_at_home() and self._scheduler.withdraw(self):
            self.mark_cancelled()
        return self.cancelled()

    def running(self) -> bool:
        member, call = self.member, self.call
        if self.done() or member is None or call is None:
            return False
        return member.dispatcher.has_begun(call)

    def is_wanted(self) -> bool:
        return self.work is not None and not self.done()

    def settle(self, outcome: Received) -> None:
        if outcome is not CANCELLED:
            self._scheduler.finish(self, outcome)

    def _hurry(self, seconds: float) -> None:
        member, call = self.member, self.call
        if member is not None and call is not None:
            member.dispatcher.hurry(call, seconds)
        else:
            self._scheduler.resume()

    def _watch(self) -> None:
        self.is_watched = True
        member, call = self.member, self.call
        if member is not None and call is not None:
            member.dispatcher.watch(call)


class Scheduler:
    def __init__(self, allowance: float) -> None:
        self._allowance = allowance
        #: Guards the queue and the members' tasks. It comes before a driver's.
        self._lock: Any = Lock()
        self._queue: deque[Task] = deque()
        self._members: list[Member] = []
        self._numbers = itertools.count()
        self._completer = Completer()
        self._is_closing = self._is_handing_out = self._is_inherited = False
        self._drained = Latch()

    def start(self, count: int, plan: Plan, timeout: float) -> None:
        _living.add(self)
        try:
            self._completer.start()
            for _ in range(count):
                member = Member(plan, timeout, self._note_fresh)
                member.allowance = self._allowance
                start_all([member])
                with self._lock:
                    self._members.append(member)
        except BaseException:
            self.abort()
            raise

    def check_open(self) -> None:
        if self._is_inherited:
            raise ClosedError("An executor serves only the process that made it, and not a fork.")
        if self._is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, work: Any) -> Task:
        task = Task(self, next(self._numbers), work)
        with self._lock:
            self.check_open()
            self._queue.append(task)
            self._hand_out()
        return task

    def refuse(self, error: Exception) -> Task:
        (task := Task(self, 0, None)).set_exception(error)
        return task

    def finish(self, task: Task, outcome: Received) -> None:
        """It may be called twice, after Ctrl-C."""
        if task.work is not None:
            is_failure, value = _outcome(outcome)
            if is_failure:
                self._completer.complete(task, True, value)
            else:
                task.succeed(value, self._completer)
            task.work = None
        with self._lock:
            if (member := task.member) is not None:
                member.tasks.pop(task, None)
                task.member = task.call = None
                now = time.monotonic()
                member.depth = CALLS_AHEAD if now - member.finished_at < _BRIEF_SECONDS else 1
                member.finished_at = now
                if member.allowance <= 0 and not member.tasks:
                    member.retire()
                elif len(member.tasks) > member.depth // 2 and outcome.kind == RESULT:
                    return  # several at a time cost less to hand out
            if isinstance(outcome.tree, NotStartedError):
                self._give_up_if_none_starts(outcome.tree)
            self._hand_out()

    def withdraw(self, task: Task) -> bool:
        """Say whether it will never run."""
        if self._is_reentered():
            return False
        with self._lock:
            is_withdrawn = self._withdraw(task, tells=True)
            self._hand_out()
        return is_withdrawn

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if self._is_inherited or self._is_reentered():
            self.close_later(cancel_futures)
            return
        with self._lock:
            self._is_closing = True
            sent = [task for member in self._members for task in member.tasks]
            unwanted = [*sent, *self._queue] if cancel_futures else []
            withdrawn = list(filter(self._withdraw, reversed(unwanted)))
            self._hand_out()
        for task in withdrawn:
            task.mark_cancelled()
        if wait:
            self._drained.wait()
            for member in self._members:
                member.close(None)
            self._completer.wait(None)

    def abort(self) -> None:
        """Cancel what has not begun, and kill the workers."""
        self.shutdown(False, True)
        for member in self._members:
            member.close_soon(0)

    def close_later(self, cancel_futures: bool = False) -> None:
        """For a finalizer or a signal handler, which may run while any lock is held."""
        self._is_closing = True
        if not (self._drained.is_set or self._is_inherited):
            with contextlib.suppress(RuntimeError):  # as the interpreter exits
                start(threading.Thread(target=self.shutdown, args=(False, cancel_futures)))

    def disown(self) -> None:
        self._is_inherited = True

    def resume(self) -> None:
        """In case Ctrl-C stopped the thread that was handing tasks out."""
        if not self._is_reentered():
            with self._lock:
                self._hand_out()

    def _is_reentered(self) -> bool:
        """Is this a signal handler or a finalizer, in the middle of this thread's own work here?"""
        return self._lock._is_owned() or any(each.driver.is_reentered() for each in self._members)

    def _note_fresh(self, member: Member) -> None:
        with self._lock:
            member.allowance = self._allowance - len(member.tasks)
            self._hand_out()

    # Under the lock

    def _withdraw(self, task: Task, tells: bool = False) -> bool:
        if task.work is None or not (task.member is None or self._take_back(task, tells)):
            return False
        self._completer.cancel(task)  # in case Ctrl-C keeps the caller from it
        task.work = None  # for which the queue passes over it
        return True

    def _hand_out(self) -> None:
        if self._is_handing_out:  # a driver has delivered an outcome in the middle of this
            return
        try:
            self._is_handing_out = True
            self._fill_members()
        finally:
            self._is_handing_out = False
        if self._is_closing and not (self._queue or any(each.tasks for each in self._members)):
            self._end()

    def _fill_members(self) -> None:
        queue = self._queue
        while True:
            while queue and not queue[0].is_wanted():
                queue.popleft()
            if (member := self._least_busy()) is None:
                return
            if member.is_ready and (queue or not member.tasks):
                self._rescue(member)
            if not queue:
                return
            self._send(queue[0], member)
            if len(queue) > CALLS_AHEAD * len(self._members):  # enough for all
                self._top_up(member)

    def _top_up(self, member: Member) -> None:
        queue, calls = self._queue, member.driver.calls
        for _ in range(int(min(member.depth - len(member.tasks), member.allowance))):
            if not (queue and queue[0].is_wanted() and member.is_ready and calls.may_send_new()):
                return
            self._send(queue[0], member)

    def _least_busy(self) -> Member | None:
        """Of those that have room. One that is starting comes last, and takes only one task."""
        best, least = None, math.inf
        for member in self._members:
            load: float = len(member.tasks)
            if member.allowance <= 0:
                continue
            if not member.is_ready:
                load = math.inf if load else CALLS_AHEAD
            elif load and not (load < member.depth and member.driver.calls.may_send_new()):
                continue
            if load < least:
                best, least = member, load
        return best

    def _rescue(self, taker: Member) -> None:
        """Take back the tasks that wait for another worker, if their turn is long past."""
        queue = self._queue
        overdue = queue[0].number - 4 * CALLS_AHEAD * len(self._members) if queue else math.inf
        for member in self._members:
            tasks, running = member.tasks, int(member.is_ready)
            if member is not taker and len(tasks) > running and next(iter(tasks)).number < overdue:
                waiting = list(tasks)[running:]
                if sum(map(self._take_back, reversed(waiting))):
                    member.depth = 1
                    return

    def _send(self, task: Task, member: Member) -> None:
        driver = member.driver
        # Otherwise the thread that waits for it may read its outcome, which is quickest.
        is_watched = len(self._queue) > 1 or bool(member.tasks) or not driver.calls.may_send_new()
        try:
            self._queue.popleft()
            if not member.tasks:
                member.finished_at = time.monotonic()
            task.member, member.tasks[task] = member, None
            member.allowance -= 1
            method, args = task.work
            call = member.dispatcher.post(method, args, task.settle, is_watched)
        except BaseException as error:
            self._drop(task, member, error)
            if not isinstance(error, Exception):
                raise
            return
        if task.member is member:
            task.call = call
            if task.is_watched and not is_watched:
                member.dispatcher.watch(call)

    def _drop(self, task: Task, member: Member, error: BaseException) -> None:
        if not isinstance(error, Exception):
            error = HalError("The task was lost when the thread that sent it was interrupted.")
        self._completer.complete(task, True, error)
        if task in member.tasks:
            del member.tasks[task]
            member.allowance += 1
        task.member = task.work = None

    def _take_back(self, task: Task, tells: bool = False) -> bool:
        """Move it to the head of the queue, unless its worker has begun it, and may be told."""
        member, call = task.member, task.call
        if member is None or call is None:
            return False
        try:
            member.dispatcher.cancel(call, tells)
        finally:
            if is_back := call.outcome is CANCELLED:
                del member.tasks[task]
                member.allowance += 1
                task.member = task.call = None
                self._queue.appendleft(task)
        return is_back

    def _give_up_if_none_starts(self, error: NotStartedError) -> None:
        """Or each task in turn would wait for an initializer that fails."""
        if not any(member.is_ready for member in self._members):
            while self._queue:
                if (task := self._queue.popleft()).work is not None:
                    (twin := copy.copy(error)).__cause__ = error.__cause__
                    self._completer.complete(task, True, twin)
                    task.work = None

    def _end(self) -> None:
        for member in self._members:
            member.begin_close()
        self._completer.stop()
        forget_definitions()
        self._drained.set()
        _living.discard(self)


def _outcome(reply: Received) -> tuple[bool, Any]:
    try:
        return outcome_of(reply.tree) if reply.kind == RESULT else (True, failure_of(reply, True))
    except Exception as error:  # which the user's classes may raise, and this thread must outlive
        return True, error


_living: set[Scheduler] = set()


@at_exit(Stage.EXECUTORS)
def _finish_all() -> None:
    for scheduler in list(_living):
        scheduler.shutdown(True, False)


def _disown_all() -> None:
    while _living:
        _living.pop().disown()


os.register_at_fork(after_in_child=_disown_all)

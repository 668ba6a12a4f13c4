"""The calls that a batched method will run together."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from hal.ipc.server.batched import Batched
from hal.ipc.server.cancelling import current
from hal.ipc.server.replies import Job


class Batch:
    """Its calls keep their tickets until it begins, so that they can be cancelled or moved.

    Once it has begun, it stands for them all, and has the methods of a job.
    """

    def __init__(self, method: Batched, row: int) -> None:
        self.method, self._row, self._max_size = method, row, method.max_size
        self.due = monotonic() + method.wait
        self._members: list[tuple[Job, Sequence[Any]]] = []
        self._jobs: list[Job] = []

    def add(self, job: Job, values: Sequence[Any]) -> bool:
        """Say whether it is full."""
        job.defer()
        job.envelope.note_gentle(True)
        job.envelope.note_start(0)
        self._members.append((job, values))
        if len(self._members) < self._max_size:
            return False
        count = 0
        for job, _ in self._members:
            count += _is_wanted(job)
        return count >= self._max_size

    def weed(self) -> list[Job]:
        """Take out the calls that are no longer wanted."""
        members, self._members, unwanted = self._members, [], []
        for member in members:
            if _is_wanted(member[0]):
                self._members.append(member)
            else:
                unwanted.append(member[0])
        return unwanted

    def begin(self) -> list[Sequence[Any]]:
        """Return the values of the calls that are still wanted."""
        members, self._members = self._members, []
        rows, now = [], monotonic()
        for job, values in members:
            job.envelope.note_gentle(False)
            if job.is_dropped() or not job.claim():
                job.withdraw()
                job.reply_if_heard()
            else:
                job.begin(self._row, now)
                job.is_own = False
                self._jobs.append(job)
                rows.append(values)
        current.set(self)
        return rows

    def is_cancelled(self) -> bool:
        gone = [job for job in self._jobs if job.is_cancelled()]
        if len(gone) == len(self._jobs):
            return True
        for job in gone:
            if job.envelope is not None and job.envelope.is_gentle:
                job.envelope.note_start(0)  # the batch goes on for the others, and is not stuck
        return False

    def turn_gentle(self) -> None:
        for job in self._jobs:
            job.turn_gentle()

    def take(self, results: Any) -> None:
        for job, result in zip(self._jobs, self.method.split(results, len(self._jobs))):
            try:
                job.take(result)
            except Exception as error:
                job.fail(error)

    def fail(self, error: BaseException) -> None:
        first, *others = self._jobs
        first.fail(error)
        for job in others:
            job.fail_like(first)

    def withdraw(self) -> None:
        for job in self._jobs:
            job.withdraw()

    def reply_if_heard(self) -> None:
        for job in self._jobs:
            job.reply_if_heard()


def _is_wanted(job: Job) -> bool:
    return not job.is_dropped() and (job.request.since != 0 or job.envelope.has_ticket())

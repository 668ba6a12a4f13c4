"""The supervisor of a replica: a worker that is replaced as soon as it dies, wanted or not."""

import logging
import time

from hal.errors import HalError
from hal.ipc.client import upkeep
from hal.ipc.client.parent import Parent
from hal.ipc.client.process import Process
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire import dials

_log = logging.getLogger("hal")
#: One that has lived so long is replaced with no delay, as is the first to die.
_STEADY_SECONDS = 5.0
#: The delay doubles from the first of these, up to the second if the last one did any work.
_FIRST_DELAY, _LONGEST_DELAY_IF_USEFUL, _LONGEST_DELAY = 0.05, 0.8, 6.4


class Replica(Parent):
    _ready_at = _finished_before = 0.0
    #: How long the next replacement waits, and when this one may start.
    _delay = _next_start = 0.0

    def _adopt(self, link: ReferenceLink) -> None:
        assert self._process is not None
        self._ready_at, self._finished_before = time.monotonic(), self._gauge.get(dials.FINISHED)
        super()._adopt(link)
        try:
            self._process.watch(lambda wake=self.driver.wake: wake.put(None))  # type: ignore[misc]
        except HalError as error:
            _log.warning("Only a call will notice if replica %d dies: %s", self.pid, str(error))

    def _tend(self) -> None:
        super()._tend()
        if self._process is not None and self._process.has_died:
            upkeep.ping_if_idle(self.driver)  # which finds that out

    def _mend(self, busy: bool) -> bool:
        if not self._restart:
            return False
        if (left := self._next_start - time.monotonic()) > 0:
            upkeep.may_sleep(self.driver)
            self._nap(min(left, self.driver.slice))
        else:
            self._replace_worker()
        return True

    def _succeed(self, process: Process, is_heard: bool) -> bool:
        if time.monotonic() - self._ready_at > _STEADY_SECONDS:
            self._delay = 0.0
        elif self._gauge.get(dials.FINISHED) > self._finished_before:
            self._delay = min(self._delay, _LONGEST_DELAY_IF_USEFUL)
        delay = self._put_off()
        when = f"and is being replaced{f' in {delay:g} s' if delay else ''}"
        _log.log(logging.INFO if is_heard else logging.WARNING, "%s", process.died(when, ""))
        if not delay and not self._closing:
            self._launch_early()
        return True

    def _note_failed_start(self, error: Exception) -> None:
        if not self._closing:
            self._delay = max(self._delay, _FIRST_DELAY)
            _log.warning(
                "A replica did not start, and is tried in %g s.", self._put_off(), exc_info=error
            )
        self._gauge.put(dials.HAS_FAILED, True)
        self._gauge.add(dials.FAILED_STARTS, 1)
        self._fail_waiting(lambda _: self._not_replaced(error))

    def _put_off(self) -> float:
        delay, self._delay = self._delay, min(max(2 * self._delay, _FIRST_DELAY), _LONGEST_DELAY)
        self._next_start = time.monotonic() + delay
        return delay

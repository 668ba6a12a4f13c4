"""Moving calls that have not begun from one replica to another, by their tickets."""

import weakref
from collections.abc import Iterator
from math import inf
from time import monotonic

from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.driver import LAGGING, UNREADY, Driver
from hal.ipc.client.state import QUEUED, SENT, Call
from hal.ipc.wire.dials import FINISHED, TICKING

#: A replica that runs nothing and begins no call for so long is taken to be stopped.
_SILENT_SECONDS = 0.1


class Balancer:
    """Looks after one driver's calls, on its supervisor's thread."""

    def __init__(self, dispatcher: Dispatcher, driver: Driver) -> None:
        self._dispatcher, self._driver = dispatcher, driver
        self._next_look = 0.0
        #: The first call that waits. Since when it has, with this replica finishing none; and how
        #: many calls each had finished then.
        self._oldest: weakref.ref[Call] | None = None
        self._since = 0.0
        self._finished: dict[Driver, float] = {}

    def tend(self) -> None:
        driver, drivers = self._driver, self._dispatcher.drivers
        if len(drivers) == 1 and drivers[0] is driver:
            return
        if driver not in drivers:
            self._move_all(below=inf)
        elif driver.cost() >= UNREADY:
            self._move_all(below=UNREADY)
        elif (now := monotonic()) >= self._next_look:
            self._next_look = now + driver.slice / 2
            self._share(drivers, now)

    def evacuate(self) -> None:
        """Move all that another replica could take, even one that is still starting."""
        self._move_all(below=2 * UNREADY)

    def _move_all(self, below: float) -> None:
        dispatcher, targets = self._dispatcher, set()
        with dispatcher.lock:
            for call in list(self._movable()):
                target = dispatcher.least_busy()
                if target is self._driver or not target.cost() < below:
                    break
                self._move(call, target)
                targets.add(target)
        for target in targets:
            target.send_queued()

    def _share(self, drivers: list[Driver], now: float) -> None:
        """Give calls to a replica that is idle, or that would have run them by now."""
        driver, finished = self._driver, {each: each.gauge.get(FINISHED) for each in drivers}
        with driver.lock:
            is_ticking = driver.gauge.get(TICKING) > 0
            # Calls that an idle replica has gathered are only waiting for their batch.
            oldest = next(map(weakref.ref, self._movable(is_ticking)), None)
            if oldest != self._oldest or self._finished.get(driver) != finished[driver]:
                self._finished, self._oldest, self._since = finished, oldest, now
            target = min([each for each in drivers if each is not driver], key=Driver.cost)
            if oldest is None or (cost := target.cost()) >= LAGGING:
                return
            if is_ticking:
                is_stuck = finished[target] - self._finished.get(target, inf) > cost + 1
            else:
                is_stuck = now - self._since > _SILENT_SECONDS
            if not (is_stuck or (is_ticking and cost == 0)):
                return
            waiting = list(self._movable(is_ticking))
            for call in waiting if is_stuck else waiting[: (len(waiting) + 1) // 2]:
                self._move(call, target)
            if is_stuck:
                driver.lagged_at = finished[driver]
        target.send_queued()

    def _movable(self, takes_gathered: bool = True) -> Iterator[Call]:
        calls, may_follow = self._driver.calls, True
        for call in calls.in_flight.values():
            if call.state is SENT and call.slot.envelope.has_ticket() and not call.is_pinned:
                if takes_gathered or not call.slot.envelope.is_gentle:
                    yield call
                else:
                    may_follow = False
        yield from (call for call in calls.queued if may_follow and not call.is_pinned)

    def _move(self, call: Call, target: Driver) -> None:
        source = self._driver
        if call.state is not QUEUED:
            try:
                packed = call.slot.copy_out(call.nbytes)
            except MemoryError:
                return
            if not source.withdraw(call):
                return
            call.packed = packed
        source.calls.release(call)
        call.driver, target.heard_at = target, monotonic()
        target.calls.queue(call)
        target.calls.watch(call)
        if call.since:
            target.expect(call)
        source.publish()
        target.publish()
        target.rouse()

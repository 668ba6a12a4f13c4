"""Moving calls that have not begun from one replica to another, by their tickets."""

from time import monotonic

from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.driver import LAGGING, UNREADY, Driver
from hal.ipc.client.state import QUEUED, SENT, Call
from hal.ipc.wire.dials import FINISHED, TICKING


class Balancer:
    """Looks after one driver's calls, on its supervisor's thread."""

    def __init__(self, dispatcher: Dispatcher, driver: Driver) -> None:
        self._dispatcher, self._driver = dispatcher, driver
        self._next_look = 0.0
        #: How many calls each replica had finished, when this one was last seen to finish any.
        self._finished: dict[Driver, float] = {}

    def tend(self) -> None:
        driver, drivers = self._driver, self._dispatcher.drivers
        if len(drivers) == 1 and drivers[0] is driver:
            return
        if driver not in drivers:
            self._move_all(below=float("inf"))
        elif driver.cost() >= UNREADY:
            self._move_all(below=UNREADY)
        elif (now := monotonic()) >= self._next_look:
            self._next_look = now + driver.slice / 2
            self._share(drivers)

    def evacuate(self) -> None:
        """Move all that another replica could take, even one that is still starting."""
        self._move_all(below=2 * UNREADY)

    def _move_all(self, below: float) -> None:
        dispatcher, targets = self._dispatcher, set()
        with dispatcher.lock:
            for call in self._movable():
                target = dispatcher.least_busy()
                if target is self._driver or not target.cost() < below:
                    break
                self._move(call, target)
                targets.add(target)
        for target in targets:
            target.send_queued()

    def _share(self, drivers: list[Driver]) -> None:
        """Give calls to a replica that is idle, or that would have run them by now."""
        driver, finished = self._driver, {each: each.gauge.get(FINISHED) for each in drivers}
        if self._finished.get(driver) != finished[driver] or not driver.gauge.get(TICKING):
            self._finished = finished
        with driver.lock:
            target = min([each for each in drivers if each is not driver], key=Driver.cost)
            if (cost := target.cost()) >= LAGGING or not driver.gauge.get(TICKING):
                return
            is_stuck = finished[target] - self._finished.get(target, finished[target]) > cost + 1
            waiting = self._movable() if is_stuck or cost == 0 else []
            for call in waiting if is_stuck else waiting[: (len(waiting) + 1) // 2]:
                self._move(call, target)
            if is_stuck and waiting:
                driver.lagged_at = finished[driver]
        if waiting:
            target.send_queued()

    def _movable(self) -> list[Call]:
        calls = self._driver.calls
        sent = [call for call in calls.in_flight.values() if call.state is SENT]
        waiting = [call for call in sent if call.slot.envelope.has_ticket()]
        return [call for call in (*waiting, *calls.queued) if not call.is_pinned]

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

"""The supervisor of a link to a named server or to one of its replicas, which it cannot kill."""

import contextlib
import copy
import time
from typing import Protocol

from hal._pids import mention
from hal.errors import CallTimeoutError, ClosedError, ConfigError, HalError, WorkerDiedError
from hal.ipc.client import deadlines, upkeep
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.site import Site
from hal.ipc.client.state import Call
from hal.ipc.client.supervisor import Supervisor
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire import dials
from hal.ipc.wire.board import STOPPING
from hal.ipc.wire.link import failed
from hal.ipc.wire.signals import FULL, HAS_REPLICAS, OUT_OF_DESCRIPTORS, PING, STOPPED
from hal.plugin.discovery import host_hooks
from hal.tree.messages import pack

#: For the server to let go of this process's device memory, before that is freed.
_PARTING_SECONDS = 1.0
#: As calls in flight: the server may yet look for the ticket of any that was withdrawn.
_ALL_SLOTS = range(1 << 62)
#: How often it looks for a process to take the calls that wait.
_LOOK_SECONDS = 0.01
#: Links in a row that may be lost with nothing read from them, before the waiting calls fail.
_MOST_FRUITLESS_LINKS = 8


class Itinerary(Protocol):
    dispatcher: Dispatcher
    #: How long a call waits for the server to come back, or None if it does not.
    patience: float | None

    def move_on(self, site: Site) -> bool: ...


class Visitor(Supervisor):
    closed_text = "The connection has been closed. Connect again."

    def __init__(self, itinerary: Itinerary, site: Site, index: int) -> None:
        super().__init__(itinerary.dispatcher, site.board, index)
        self._itinerary, self._site, self._name = itinerary, site, site.name
        self.pid = site.pid
        self._reconnects = itinerary.patience is not None
        self._fruitless_links, self._failed_starts, self._next_look = 0, self._count_failures(), 0.0
        #: With no server: since when each call has been waiting for one.
        self._stranded: dict[Call, float] = {}

    def _open(self) -> None:
        if (channel := self._site.connect(self._index)) is not None:
            peer, allow_pickle = f"server {self._name!r}", self.dispatcher.allow_pickle
            self._adopt(ReferenceLink(host_hooks(), channel, peer, False, allow_pickle))

    def _expire(self) -> float:
        late, left = deadlines.overdue(self.driver, is_shared=True)
        for call in late:
            self.dispatcher.give_up(call, failed(self._timed_out(call)))
        return left

    def _tend(self) -> None:
        board = self._site.board
        is_left = board.is_replaced() or (self._reconnects and board.state == STOPPING)
        if is_left and self._link is not None and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            with contextlib.suppress(HalError):  # `_mend` reports it, if it comes to matter
                self._itinerary.move_on(self._site)
        super()._tend()

    def _lose(self, link: ReferenceLink, error: HalError | None) -> None:
        assert error is not None
        driver, site = self.driver, self._site
        begun = upkeep.disconnect(driver)
        link.close()
        self._fruitless_links = 0 if begun or link.peer_seen else self._fruitless_links + 1
        is_turned_away = not isinstance(error, ClosedError) or (
            link.goodbye is not None and link.goodbye[0] != STOPPED
        )
        may_go_on = self._reconnects or site.board.is_replaced() or site.has_replicas
        if not (may_go_on or self._closing):
            ending = self._ending(link, error, "")
            driver.refusal = lambda: copy.copy(ending)
        upkeep.fail(driver, begun, lambda call: self._cut_short(link, error, call))
        if is_turned_away or not may_go_on or self._fruitless_links > _MOST_FRUITLESS_LINKS:
            self._fruitless_links = 0
            self._fail_waiting(lambda call: self._ending(link, error, f" before it began {call}"))
        link.ledger.close()

    def _mend(self, busy: bool) -> bool:
        if not busy:
            return False
        self._expire()
        try:
            if self._fruitless_links:  # a process that is dying may still take a connection
                time.sleep(_LOOK_SECONDS)
            self._open()
            if self._link is None and self._site.has_replicas and self._site.is_up():
                self._wait_for_replica()
            elif self._link is None:
                self._wait_for_server()
        except HalError as error:
            self._fail_waiting(lambda _, error=error: copy.copy(error))  # type: ignore[misc]
        if self._link is None and self.driver.calls.queued:
            self._nap(_LOOK_SECONDS)
        return True

    def _wait_for_replica(self) -> None:
        gauges, before = self._site.board.gauges, self._failed_starts
        self._failed_starts = self._count_failures()
        if self._failed_starts > before and self.driver.gauge.get(dials.HAS_FAILED):
            are_all_failing = all(gauge.get(dials.HAS_FAILED) for gauge in gauges)
            calls = [c for c in upkeep.queued(self.driver) if are_all_failing or c.is_pinned]
            upkeep.fail(self.driver, calls, self._not_replaced)

    def _wait_for_server(self) -> None:
        driver, patience = self.driver, self._itinerary.patience
        may_move = self._reconnects or self._site.board.is_replaced()
        if may_move and self._itinerary.move_on(self._site):
            self._balancer.tend()
        elif patience is not None and not self._closing:
            now = time.monotonic()
            self._stranded = {c: self._stranded.get(c, now) for c in upkeep.queued(driver)}
            late = [call for call, since in self._stranded.items() if now - since > patience]
            upkeep.fail(driver, late, lambda call: self._not_back(call, patience))
            return
        elif not self._closing:
            ending = self._gone("")
            driver.refusal = lambda: copy.copy(ending)
        self._fail_waiting(lambda call: self._gone(f" before it began {call}"))

    def _count_failures(self) -> float:
        return sum(gauge.get(dials.FAILED_STARTS) for gauge in self._site.board.gauges)

    def _part(self, link: ReferenceLink) -> None:
        if link.ledger.holds_device_memory() and not self._aborted:
            link.ledger.forget_all()
            with contextlib.suppress(HalError):
                slot = link.write(pack((), "ping"), None, _ALL_SLOTS)
                link.send(PING, slot.sequence, b"", slot)
                while (reply := link.receive(_PARTING_SECONDS)) and reply.number != slot.sequence:
                    pass

    def _end(self, is_idle: bool, begun: list[Call]) -> None:
        self._stranded = {}
        for call in begun:  # which the server may still be running
            if call.references is not None:
                call.references.take_back(is_returned=False, is_exposed=True)

    # Errors

    def _cut_short(self, link: ReferenceLink, error: HalError, call: Call) -> HalError:
        if deadlines.has_overrun(call, self._site.board.terms.call_timeout):
            return self._timed_out(call)
        if isinstance(ending := self._ending(link, error, f" during {call}"), WorkerDiedError):
            ending.started = True
        return ending

    def _ending(self, link: ReferenceLink, error: HalError, when: str) -> HalError:
        reason, limit = link.goodbye or (None, "")
        if reason == FULL:
            return ClosedError(
                f"Server {self._name!r} turned this client away, since it has {limit} already. "
                "Connect again once one has left, or raise its max_clients."
            )
        if reason == OUT_OF_DESCRIPTORS:
            return ClosedError(
                f"Server {self._name!r} turned this client away, since it has reached its limit of "
                f"{limit} open files. Connect again once one has left, or raise its `ulimit -n`."
            )
        if reason == HAS_REPLICAS:
            return ConfigError(
                f"Server {self._name!r} has replicas, which this process cannot find. "
                "Give both the same HAL_SHM_DIR, and connect again."
            )
        if not isinstance(error, ClosedError):
            return copy.copy(error)
        if self._site.has_replicas and self._site.is_up():
            return WorkerDiedError(
                f"A replica of server {self._name!r} died{when}. Later calls go to another."
            )
        return self._gone(when, reason == STOPPED)

    def _gone(self, when: str, has_stopped: bool = False) -> WorkerDiedError:
        how = "stopped" if has_stopped or self._site.board.is_ending() else "died"
        remedy = "Connect again once it has been started anew, or connect with reconnect=True."
        if self._closing:
            remedy = "The connection was closed meanwhile."
        elif self._reconnects:
            remedy = "Later calls go to the next server of that name."
        return WorkerDiedError(f"Server {self._name!r}{mention(self.pid)} {how}{when}. {remedy}")

    def _not_back(self, call: Call, patience: float) -> WorkerDiedError:
        return self._gone(f", and {call} waited {patience:g} s for another")

    def _not_replaced(self, call: Call) -> WorkerDiedError:
        return WorkerDiedError(
            f"Server {self._name!r} has no replica for {call}, since fresh ones do not start. "
            "Its log says why."
        )

    def _timed_out(self, call: Call) -> CallTimeoutError:
        if deadlines.has_overrun(call, limit := self._site.board.terms.call_timeout):
            return CallTimeoutError(
                f"Server {self._name!r} stops {call}, which took longer than {limit:g} s. "
                "If it needs more time, raise the server's call_timeout."
            )
        if self._link is None:
            return CallTimeoutError(
                f"Server {self._name!r} had no process for {call} in {call.timeout:g} s, so it "
                "never ran. To wait longer for one to start, raise call_timeout."
            )
        return CallTimeoutError(
            f"Server {self._name!r} did not answer {call} in {call.timeout:g} s. If it has begun "
            "the call, that goes on until it returns. For more time, raise call_timeout."
        )

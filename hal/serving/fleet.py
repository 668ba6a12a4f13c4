"""A named server with replicas: this process has the name, and keeps those that serve it alive.

No call passes through here. A client finds the replicas on the board, and connects to each.
"""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hal.errors import HalError
from hal.ipc.client.deadlines import GRACE_SECONDS
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.parent import Plan
from hal.ipc.client.replica import Replica
from hal.ipc.client.supervisor import start_all
from hal.ipc.client.worker import check_factory, plan_of
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.server.door import Door, knock
from hal.ipc.server.reception import Options
from hal.ipc.server.service import Service
from hal.ipc.wire import dials
from hal.ipc.wire.board import Board, Terms, clocks_of, key_of
from hal.ipc.wire.signals import GOODBYE, HAS_REPLICAS
from hal.plugin.discovery import host_hooks
from hal.serving.branch import Branch

_log = logging.getLogger("hal")
#: While it waits for its replicas to end, it wakes them again so often.
_KNOCK_SECONDS = 0.1


class Keeper(Replica):
    """Its worker has one call, which serves. The clients' calls are seen on the server's board."""

    closed_text = "The server has been closed."

    def __init__(self, plan: Plan, name: str, board: Board, index: int) -> None:
        dispatcher = Dispatcher(math.inf, is_shared=False, allow_pickle=True)
        super().__init__(dispatcher, Board.for_workers(Terms()), 0, plan)
        dispatcher.use([self.driver])
        self._name, self._limit, self._gauge = name, board.terms.call_timeout, board.gauges[index]
        self._board, self._has_served = board, False

    def knock(self) -> None:
        if self._gauge.get(dials.IS_READY):
            knock(self._gauge.text(dials.ADDRESS, dials.ADDRESS_WORDS).decode())

    def _adopt(self, link: ReferenceLink) -> None:
        super()._adopt(link)
        with contextlib.suppress(HalError):  # it is being closed
            self.dispatcher.post("run", (), self._note_return, True)

    def _note_return(self, _: object) -> None:
        self._has_served = True

    def _tend(self) -> None:
        has_served, self._has_served = self._has_served, False
        if self._board.is_ending():
            if has_served or self._link is None:
                self.begin_close()
        elif has_served and self._link is not None and self._process is not None:
            self._process.kill()  # its loop has failed
        super()._tend()

    def _expire(self) -> float:
        now, process = time.monotonic(), self._process
        ends = [
            clock.since + self._limit + GRACE_SECONDS * clock.is_gentle
            for clock in (clocks_of(self._gauge) if self._limit != math.inf else ())
        ]
        if (left := min(ends, default=math.inf) - now) > 0:
            return left
        if process is not None and self._gauge.get(dials.IS_READY):
            text = "Server %r kills replica %d, in which a call has run for over %g s."
            _log.warning(text, self._name, process.pid, self._limit)
            self._gauge.put(dials.IS_READY, False)
            process.kill()
        return math.inf

    def _is_heard(self, has_failed_a_call: bool) -> bool:
        return False  # its clients are other processes


class Fleet(Service):
    def __init__(self, door: Door) -> None:
        super().__init__(door)
        self._keepers: list[Keeper] = []

    def launch(self, plans: Sequence[Plan]) -> None:
        door = self.door
        self._keepers = [Keeper(plan, door.name, door.board, n) for n, plan in enumerate(plans)]
        start_all(self._keepers)
        door.open()

    def count_clients(self) -> int:
        return self.door.board.count_clients()

    def _serve(self, on_ready: Callable[[], object]) -> None:
        on_ready()
        while not self._is_ending():
            if host_hooks().hal_ready(self.door.listener, math.inf):
                self._turn_away()
        self._drain()

    def _turn_away(self) -> None:
        """Whoever connects here only wants to wake it, or has not found the board."""
        hooks = host_hooks()
        try:
            channel = hooks.hal_accept(self.door.listener, None, 0)
        except HalError:
            time.sleep(_KNOCK_SECONDS)
            return
        if channel is not None:
            link = ReferenceLink(hooks, channel, "a client", True, False)
            with contextlib.closing(link), contextlib.suppress(HalError):
                link.send_bare(GOODBYE, HAS_REPLICAS, "")

    def _drain(self) -> None:
        self.door.shut()
        for keeper in self._keepers:
            keeper.begin_close()
        while living := [keeper for keeper in self._keepers if not keeper.is_finished]:
            for keeper in living:
                keeper.knock()
            living[0].await_end(_KNOCK_SECONDS)

    def close(self) -> None:
        if self._runner is None and os.getpid() == self._pid and not self.finished.is_set:
            self.stop()
            self._drain()  # its replicas have been answering all the same
        super().close()

    def _clean_up(self) -> None:
        for keeper in self._keepers:
            keeper.close(0)


def start_fleet(
    factory: Any,
    name: str,
    terms: Terms,
    options: Options,
    replace: bool,
    args: Any,
    kwargs: Any,
    env: Mapping[str, str | None] | None,
    start_timeout: float | None,
) -> Fleet:
    """Return once every replica is ready."""
    making = factory, *check_factory("With replicas, a server", factory, args, kwargs)
    fleet = Fleet(door := Door.named(name, terms, replace))
    try:
        place = name, key_of(door.address, os.getpid()), options
        arguments = [(making, *place, index) for index in range(terms.replicas)]
        fleet.launch(
            [plan_of(factory, (Branch, each, {}), True, env, start_timeout) for each in arguments]
        )
    except BaseException:
        fleet.close()
        raise
    return fleet

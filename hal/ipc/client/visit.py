"""A connection's team, which follows a name from one server to the next."""

import os
import weakref
from collections.abc import Sequence

from hal._locks import RLock
from hal._pids import mention
from hal._waiting import poll
from hal.errors import HalError, WorkerDiedError
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.site import Site, find, look_for
from hal.ipc.client.supervisor import Supervisor, start_all
from hal.ipc.client.team import Team
from hal.ipc.client.visitor import Visitor
from hal.ipc.wire.board import Board


class Visit(Team):
    def __init__(self, dispatcher: Dispatcher, site: Site, patience: float | None) -> None:
        """`patience` is how long a call waits for the server to come back, if it does."""
        super().__init__(dispatcher)
        self._site, self.patience = site, patience
        #: Those of earlier servers, which are finishing their calls.
        self._former: list[Supervisor] = []
        self._lock = RLock()
        self.enlist(self._visitors_of(site))
        _visits.add(self)

    def board(self) -> Board:
        self.refresh(0)
        super().board()
        site = self._site
        if not site.has_board:
            raise HalError(
                f"Server {site.name!r} has no statistics that this process can see. Give both the "
                "same HAL_SHM_DIR, with room for a file."
            )
        if not site.board.has_poster():
            if site.board.is_replaced() and self.move_on(site):  # just now
                return self.board()
            raise WorkerDiedError(f"Server {site.name!r}{mention(site.pid)} has ended.")
        return site.board

    def refresh(self, timeout: float) -> None:
        if self.dispatcher.prepare is not None:
            self.dispatcher.prepare()
        site = self._site
        may_move = self.patience is not None or site.board.is_replaced()
        if may_move and not self.has_ended() and not site.is_up():
            poll(lambda: self.move_on(site) or None, min(timeout, self.patience or 0))

    def move_on(self, site: Site) -> bool:
        """Go from this server to the one that has the name now, and say whether there is one."""
        with self._lock:
            if site is self._site and (fresh := look_for(site.name, besides=site)) is not None:
                self._switch(fresh)
            return site is not self._site

    def note_fork(self) -> None:
        self._lock, self._former = RLock(), []
        if not self.has_ended():
            self.dispatcher.prepare = self._connect_afresh

    def _connect_afresh(self) -> None:
        with self._lock:
            if self.dispatcher.prepare is not None and not self._is_closing:
                self._switch(find(self._site.name, 0))
            self.dispatcher.prepare = None

    def _switch(self, site: Site) -> None:
        former, members = self.members, self._visitors_of(site)
        start_all(members)
        self._former = [each for each in (*self._former, *former) if not each.is_finished]
        self._site = site
        self.enlist(members)
        for member in former:
            member.supersede()
        if self._is_closing:
            for member in former:
                member.hand_calls_on()
            self.begin_close()

    def _visitors_of(self, site: Site) -> list[Visitor]:
        return [Visitor(self, site, index) for index in range(len(site.board.gauges))]

    def _everyone(self) -> Sequence[Supervisor]:
        return [*self._former, *self.members]


def _note_fork() -> None:
    for visit in _visits:
        visit.note_fork()


_visits = weakref.WeakSet[Visit]()
os.register_at_fork(after_in_child=_note_fork)

"""All that is behind one endpoint: its dispatcher, and a supervisor for each serving process."""

import time
from collections.abc import Sequence

from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.supervisor import Supervisor, start_all
from hal.ipc.wire.board import Board


class Team:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.members: Sequence[Supervisor] = []
        self._is_closing = False

    @property
    def pid(self) -> int | None:
        return self.members[0].pid

    def enlist(self, members: Sequence[Supervisor]) -> None:
        self.members = members
        self.dispatcher.use([member.driver for member in members])

    def start(self) -> None:
        start_all(self.members)

    def board(self) -> Board:
        """Raises what a call would, if none can be made."""
        drivers = self.dispatcher.drivers
        refusals = [driver.refusal for driver in drivers]
        if refusals[0] is not None and None not in refusals:
            raise refusals[0]()
        return drivers[0].board

    def refresh(self, timeout: float) -> None:
        """See that the members are those of the processes that a call would now go to."""

    def has_ended(self) -> bool:
        """Closed, or lost for good. A fork does not count."""
        return self._is_closing or all(member.has_ended() for member in self.members)

    def begin_close(self) -> None:
        """Take no more calls, and stop once those taken are done. Takes no lock."""
        self._is_closing = True
        for member in self._everyone():
            member.begin_close()

    def close(self, timeout: float | None) -> None:
        self.begin_close()
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self._close_each(deadline)
        except BaseException:
            self._close_each(0)
            raise

    def close_soon(self, patience: float) -> None:
        self.begin_close()
        for member in self._everyone():
            member.close_soon(patience)

    def _close_each(self, deadline: float | None) -> None:
        closed: list[Supervisor] = []
        # Its calls may go to new members meanwhile.
        while member := next((each for each in self._everyone() if each not in closed), None):
            member.close(None if deadline is None else max(deadline - time.monotonic(), 0))
            closed.append(member)

    def _everyone(self) -> Sequence[Supervisor]:
        return self.members

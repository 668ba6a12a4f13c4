"""The supervisor of a connection to a named server, which it can neither kill nor replace."""

import contextlib
import copy

from hal._waiting import poll
from hal.errors import CallTimeoutError, ClosedError, HalError, NotFoundError, WorkerDiedError
from hal.ipc.calls import Call, ping
from hal.ipc.client import Client
from hal.ipc.link import FULL, STOPPED, Link, failed
from hal.ipc.supervisor import SLICE_SECONDS, Supervisor
from hal.plugin.discovery import host_hooks

#: For the server to let go of this process's device memory, before that is freed.
_PARTING_SECONDS = 1.0


class Visitor(Supervisor):
    closed_text = "The connection has been closed. Connect again."

    def __init__(self, name: str, patience: float, timeout: float, allow_pickle: bool) -> None:
        super().__init__(Client(timeout, is_shared=True))
        self._name, self._allow_pickle = name, allow_pickle
        self._channel, self.pid = _find(name, patience)

    def _open(self) -> None:
        channel, self._channel = self._channel, None
        self._adopt(
            Link(host_hooks(), channel, f"server {self._name!r}", False, self._allow_pickle)
        )

    def _read_reply(self, link: Link) -> None:
        overdue, left = self.client.expire()
        for call in overdue:
            call.deliver(failed(self._timed_out(call)), self._completer)
        if self.client.time_left() is not None:
            self._receive(link, min(left, SLICE_SECONDS))

    def _lose(self, link: Link, error: HalError) -> None:
        self._link = None
        outcomes, unanswered = self.client.disconnect(link)
        link.close()
        if not self._closing:
            ending = self._ending(link, error, "")
            self.client.refusal = lambda: copy.copy(ending)
        for call in unanswered + self.client.take_queued():
            when = f" {'during' if call.started() else 'before it began'} {call}"
            outcomes.append((call, failed(self._ending(link, error, when))))
        self._settle(outcomes)
        link.ledger.close()

    def _ending(self, link: Link, error: HalError, when: str) -> HalError:
        reason, most = link.goodbye or (None, 0)
        if reason == FULL:
            return ClosedError(
                f"Server {self._name!r} turned this client away, since it has {most} already. "
                "Connect again once one has left, or raise its max_clients."
            )
        if not isinstance(error, ClosedError):
            return copy.copy(error)
        how = "stopped" if reason == STOPPED else "died"
        return WorkerDiedError(
            f"Server {self._name!r} (process {self.pid}) {how}{when}. "
            "Connect again once it has been started anew."
        )

    def _part(self, link: Link) -> None:
        if link.ledger.holds_device_memory() and not self._aborted:
            link.ledger.forget_all()
            call = ping()
            with contextlib.suppress(HalError):
                slot = link.write(call.message)
                link.send(call.kind, slot.sequence, b"", call.message, slot)
                link.receive(_PARTING_SECONDS)

    def _end(self, is_idle: bool, unanswered: list[Call]) -> None:
        for call in unanswered:  # which the server may yet run
            call.take_back(is_returned=False, is_exposed=True)

    def _timed_out(self, call: Call) -> CallTimeoutError:
        return CallTimeoutError(
            f"Server {self._name!r} did not answer {call} in {self.client.timeout:g} s. "
            "It may still run it. If it needs more time, raise call_timeout."
        )


def _find(name: str, patience: float) -> tuple[object, int]:
    hooks = host_hooks()

    def attempt() -> tuple[object, int] | None:
        if (found := hooks.hal_locate(name)) is not None:
            with contextlib.suppress(NotFoundError):
                return hooks.hal_connect(found[0]), found[1]
        return None

    if (connected := poll(attempt, patience)) is not None:
        return connected
    if (found := hooks.hal_locate(name)) is not None:
        raise NotFoundError(
            f"Server {name!r} (process {found[1]}) takes no connection. It may be stopping, "
            "too busy, or in another network namespace."
        )
    waited = f" after {patience:g} s" if patience else ""
    raise NotFoundError(
        f"There is no server {name!r}{waited}. Start it with hal.serve(), or pass timeout= to wait."
    )

"""The supervisor of a connection to a named server, which it can neither kill nor replace."""

import contextlib
import copy

from hal._waiting import poll
from hal.errors import CallTimeoutError, ClosedError, HalError, NotFoundError, WorkerDiedError
from hal.ipc.client.driver import Driver
from hal.ipc.client.state import Call
from hal.ipc.client.supervisor import Supervisor
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire.link import failed
from hal.ipc.wire.signals import FULL, OUT_OF_DESCRIPTORS, PING, STOPPED
from hal.ipc.wire.signposts import refuse_other_host
from hal.plugin.discovery import host_hooks
from hal.tree.messages import pack

#: For the server to let go of this process's device memory, before that is freed.
_PARTING_SECONDS = 1.0
#: As calls in flight: the server may yet look for the ticket of any that was withdrawn.
_ALL_SLOTS = range(1 << 62)


class Visitor(Supervisor):
    closed_text = "The connection has been closed. Connect again."

    def __init__(self, name: str, patience: float, timeout: float, allow_pickle: bool) -> None:
        super().__init__(Driver(timeout, is_shared=True, allow_pickle=bool(allow_pickle)))
        self._name, self._allow_pickle = name, allow_pickle
        self._channel, self.pid = _find(name, patience)

    def _open(self) -> None:
        channel, self._channel = self._channel, None
        peer = f"server {self._name!r}"
        self._adopt(ReferenceLink(host_hooks(), channel, peer, False, self._allow_pickle))

    def _expire(self) -> float:
        late, left = self.driver.overdue()
        for call in late:
            self.driver.give_up(call, failed(self._timed_out(call)))
        return left

    def _lose(self, link: ReferenceLink, error: HalError | None) -> None:
        assert error is not None
        driver = self.driver
        begun = driver.disconnect()
        link.close()
        if not self._closing:
            ending = self._ending(link, error, "")
            driver.refusal = lambda: copy.copy(ending)
        driver.fail(begun, lambda call: self._ending(link, error, f" during {call}"))
        driver.fail(
            driver.queued(), lambda call: self._ending(link, error, f" before it began {call}")
        )
        link.ledger.close()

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
        if not isinstance(error, ClosedError):
            return copy.copy(error)
        how = "stopped" if reason == STOPPED else "died"
        return WorkerDiedError(
            f"Server {self._name!r} (process {self.pid}) {how}{when}. "
            "Connect again once it has been started anew."
        )

    def _part(self, link: ReferenceLink) -> None:
        if link.ledger.holds_device_memory() and not self._aborted:
            link.ledger.forget_all()
            with contextlib.suppress(HalError):
                slot = link.write(pack((), "ping"), None, _ALL_SLOTS)
                link.send(PING, slot.sequence, b"", slot)
                while (reply := link.receive(_PARTING_SECONDS)) and reply.number != slot.sequence:
                    pass

    def _end(self, is_idle: bool, begun: list[Call]) -> None:
        for call in begun:  # which the server may still be running
            if call.references is not None:
                call.references.take_back(is_returned=False, is_exposed=True)

    def _timed_out(self, call: Call) -> CallTimeoutError:
        return CallTimeoutError(
            f"Server {self._name!r} did not answer {call} in {self.driver.timeout:g} s. "
            "If it has begun the call, it will finish it. For more time, raise call_timeout."
        )


def _find(name: str, patience: float) -> tuple[object, int]:
    hooks = host_hooks()

    def attempt() -> tuple[object, int] | None:
        if (found := hooks.hal_locate(name)) is not None:
            with contextlib.suppress(NotFoundError):
                return hooks.hal_connect(found[0]), found[1]
        else:
            refuse_other_host(name)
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

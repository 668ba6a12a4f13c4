"""`connect`, and the connection that it returns."""

from typing import Any

from hal._checks import check_call_timeout, check_name, check_timeout
from hal.ipc.client.dispatcher import Dispatcher
from hal.ipc.client.endpoint import Endpoint

#: With `reconnect`, a call waits at least so long for the server to come back.
_RECONNECT_SECONDS = 60.0


class Connection(Endpoint):
    """A client of a named server. In a forked child, or once unpickled, it connects afresh."""

    def __init__(
        self,
        name: str,
        patience: float,
        call_timeout: float,
        allow_pickle: bool,
        reconnect_patience: float | None = None,
    ) -> None:
        # Imported here, so that a server need not pay for them.
        from hal.ipc.client.site import find
        from hal.ipc.client.visit import Visit

        self._name, self._options = name, (allow_pickle, reconnect_patience)
        dispatcher = Dispatcher(call_timeout, is_shared=True, allow_pickle=bool(allow_pickle))
        self._start(Visit(dispatcher, find(name, patience), reconnect_patience))

    @property
    def name(self) -> str:
        return self._name

    def __reduce__(self) -> Any:
        return Connection, (self._name, 0, self._timeout, *self._options)

    def __repr__(self) -> str:
        state = ", ended" if self._inner.has_ended() else ""
        pid = "" if self.pid is None else f", pid {self.pid}"
        return f"<hal.Connection to {self._name!r}{pid}{state}>"


def connect(
    name: str,
    *,
    timeout: float | None = 0,
    call_timeout: float | None = None,
    allow_pickle: bool = False,
    reconnect: bool = False,
) -> Connection:
    """Connect to a server, waiting up to `timeout` seconds for it to start. None waits for ever.

    A call with no reply `call_timeout` seconds after it was made raises CallTimeoutError.
    `allow_pickle` lets arguments and results hold any object, if the server allows that too.

    With `reconnect`, the connection survives the end of its server. Calls that the server had not
    begun, and later calls, go to the next server of that name. Each waits up to a minute for one to
    start, or up to `timeout` if that is longer.
    """
    check_name("server", name)
    patience = check_timeout("timeout", timeout)
    again = max(patience, _RECONNECT_SECONDS) if reconnect else None
    return Connection(name, patience, check_call_timeout(call_timeout), allow_pickle, again)

"""`connect`, and the connection that it returns."""

import functools
import os
import threading
import weakref
from typing import Any

from hal._checks import check_name, check_timeout
from hal.ipc.client.endpoint import Endpoint, check_call_timeout


class Connection(Endpoint):
    """A client of a named server. In a forked child, or once unpickled, it connects afresh."""

    def __init__(self, name: str, patience: float, call_timeout: float, allow_pickle: bool) -> None:
        self._name, self._call_timeout, self._allow_pickle = name, call_timeout, allow_pickle
        self._connect(patience)
        _connections.add(self)

    @property
    def name(self) -> str:
        return self._name

    def __reduce__(self) -> Any:
        return Connection, (self._name, 0, self._call_timeout, self._allow_pickle)

    def __repr__(self) -> str:
        state = ", ended" if self._supervisor.has_ended() else ""
        return f"<hal.Connection to {self._name!r}, pid {self.pid}{state}>"

    def _connect(self, patience: float) -> None:
        from hal.ipc.client.visitor import Visitor  # a server need not pay for it

        self._start(Visitor(self._name, patience, self._call_timeout, self._allow_pickle))


class _Reconnecting:
    """Stands in for a connection's driver in a forked child, until the first call."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = weakref.proxy(connection), threading.Lock()
        self.call = functools.partial(self._forward, "call")
        self.submit = functools.partial(self._forward, "submit")

    def _forward(self, name: str, *arguments: Any) -> Any:
        connection = self._connection
        with self._lock:
            if connection._driver is self:
                if connection._supervisor.has_ended():
                    return getattr(connection._supervisor.driver, name)(*arguments)  # which raises
                connection._connect(0)
        return getattr(connection._driver, name)(*arguments)


def connect(
    name: str,
    *,
    timeout: float | None = 0,
    call_timeout: float | None = None,
    allow_pickle: bool = False,
) -> Connection:
    """Connect to a server, waiting up to `timeout` seconds for it to start. None waits for ever.

    A call with no reply `call_timeout` seconds after it was made raises CallTimeoutError.
    `allow_pickle` lets the classes of the results' namedtuples and dataclasses be loaded.
    """
    check_name("server", name)
    patience = check_timeout("timeout", timeout)
    return Connection(name, patience, check_call_timeout(call_timeout), allow_pickle)


def _reconnect_all() -> None:
    for connection in _connections:
        connection._driver = _Reconnecting(connection)  # type: ignore[assignment]


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_all)

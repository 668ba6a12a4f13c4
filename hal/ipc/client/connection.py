"""`connect`, and the connection that it returns."""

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
        _connections[self] = Connection._connect_at_first_call

    @property
    def name(self) -> str:
        return self._name

    def __reduce__(self) -> Any:
        return Connection, (self._name, 0, self._call_timeout, self._allow_pickle)

    def __repr__(self) -> str:
        state = ", ended" if self._inner.has_ended() else ""
        return f"<hal.Connection to {self._name!r}, pid {self.pid}{state}>"

    def _connect(self, patience: float) -> None:
        from hal.ipc.client.visitor import Visitor  # a server need not pay for it

        self._start(Visitor(self._name, patience, self._call_timeout, self._allow_pickle))

    def _connect_at_first_call(self) -> None:
        """In a forked child."""
        self._lock = threading.Lock()
        self._driver = _Reconnecting(weakref.WeakMethod(self._own_driver))  # type: ignore[assignment]

    def _own_driver(self) -> Any:
        with self._lock:
            if isinstance(self._driver, _Reconnecting):
                if self._inner.has_ended():
                    return self._inner.driver  # which raises
                self._connect(0)
        return self._driver


class _Reconnecting:
    """Stands in for a connection's driver until that is needed."""

    def __init__(self, find: Any) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        return getattr(self._find()(), name)


def connect(
    name: str,
    *,
    timeout: float | None = 0,
    call_timeout: float | None = None,
    allow_pickle: bool = False,
) -> Connection:
    """Connect to a server, waiting up to `timeout` seconds for it to start. None waits for ever.

    A call with no reply `call_timeout` seconds after it was made raises CallTimeoutError.
    `allow_pickle` lets arguments and results hold any object, if the server allows that too.
    """
    check_name("server", name)
    patience = check_timeout("timeout", timeout)
    return Connection(name, patience, check_call_timeout(call_timeout), allow_pickle)


def _reconnect_all() -> None:
    for connection, prepare in _connections.items():
        prepare(connection)


#: Each, with what a forked child must do to it.
_connections = weakref.WeakKeyDictionary[Connection, Any]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_all)

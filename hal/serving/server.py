"""Named servers: one object, or replicas of it, and many clients."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from hal._checks import check_call_timeout, check_count, check_limit, check_name, check_positive
from hal._facade import Facade
from hal._importing import import_late
from hal.ipc.server.door import Door
from hal.ipc.server.reception import Options, Reception
from hal.ipc.server.service import Service
from hal.ipc.wire.board import Terms
from hal.plugin.discovery import host_hooks

#: Besides those of its clients: for some that wait to be taken, and for `hal top`.
_SPARE_SEATS = 128


class Server(Facade[Service]):
    """Serves an object's public methods, under a name, to any process of this user.

    The server takes the name when it is made, and answers once `run` or `start` is called. With
    `replace`, it takes the name from a live server, whose clients move over with no failed call.

    With `replicas`, the target is a factory. That many supervised processes each make the object,
    and they answer without waiting for `run`. `args`, `kwargs`, `call_timeout`, `env` and
    `start_timeout` apply to those processes, as in `spawn`.
    """

    def __init__(
        self,
        target: object,
        name: str,
        *,
        threads: int = 1,
        max_clients: int = 128,
        pool_bytes: int | None = None,
        allow_pickle: bool = False,
        max_queued: int | None = None,
        replace: bool = False,
        replicas: int | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        call_timeout: float | None = None,
        env: Mapping[str, str | None] | None = None,
        start_timeout: float | None = None,
    ) -> None:
        check_name("server", name)
        count = 0 if replicas is None else check_positive("replicas", replicas)
        if pool_bytes is None:
            pool_bytes = host_hooks().hal_devices()[0].memory // 4 // (count or 1)
        options = Options(
            check_positive("threads", threads),
            check_positive("max_clients", max_clients),
            check_count("pool_bytes", pool_bytes),
            bool(allow_pickle),
        )
        seats = options.max_clients + count + _SPARE_SEATS
        most = check_limit("max_queued", max_queued)
        terms = Terms(count, seats, options.threads, most, check_call_timeout(call_timeout))
        making = {"args": args, "kwargs": kwargs, "env": env, "start_timeout": start_timeout}
        if count:
            fleet = import_late("hal.serving.fleet")
            self._inner = fleet.start_fleet(target, name, terms, options, replace, **making)
            return
        _check_object(target, {**making, "call_timeout": call_timeout})
        door = Door.named(name, terms, replace)
        try:
            self._inner = Reception(target, door, options)
            door.open()
        except BaseException:
            door.shut()
            door.board.leave()
            raise

    @property
    def name(self) -> str:
        return self._inner.door.name

    @property
    def clients(self) -> int:
        """How many clients are connected."""
        return self._inner.count_clients()

    def run(self) -> None:
        """Answer calls on this thread, until `stop`."""
        self._inner.run()

    def start(self) -> Self:
        """Answer calls on a background thread."""
        self._inner.start()
        return self

    def stop(self) -> None:
        """Ask it to finish the calls in flight, and end. Safe in a method or a signal handler."""
        self._inner.stop()

    def close(self) -> None:
        """Stop the server, and wait until it has ended."""
        self.stop()
        self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "stopped" if self._inner.finished.is_set else f"{self.clients} clients"
        return f"<hal.Server {self.name!r}, {state}>"


def serve(target: object, name: str, **options: Any) -> None:
    """Serve an object's public methods under a name, until SIGINT or SIGTERM, or it is replaced.

    Calls in flight are then finished, unless a second signal comes. The options are `Server`'s.
    """
    with Server(target, name, **options) as server, stopped_by_signals(server):
        server.run()


@contextlib.contextmanager
def stopped_by_signals(server: Server) -> Iterator[None]:
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    is_main = threading.current_thread() is threading.main_thread()
    taken = {n: old for n, old in defaults.items() if is_main and signal.getsignal(n) == old}

    pid = os.getpid()

    def restore() -> None:
        for number, handler in taken.items():
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        restore()
        if os.getpid() == pid:
            server.stop()
        else:  # a child that a method forked
            signal.raise_signal(number)

    try:
        for number in taken:
            signal.signal(number, stop)
        yield
    finally:
        restore()


def _check_object(target: object, for_replicas: dict[str, Any]) -> None:
    if isinstance(target, type):
        raise TypeError(
            f"A server takes an object, not a class. Write {target.__name__}(...), or pass "
            "replicas= to have it made in processes of its own."
        )
    for option, value in for_replicas.items():
        if value is not None and not (option == "args" and isinstance(value, tuple) and not value):
            raise ValueError(
                f"{option} is for a server whose object is made in processes of its own. "
                "Pass replicas=1 or more, and a class or a function that makes the object."
            )

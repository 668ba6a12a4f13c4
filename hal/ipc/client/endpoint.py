"""What a worker and a connection to a server both offer."""

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from hal._checks import check_call_timeout, check_timeout
from hal._facade import Facade
from hal._importing import import_late
from hal.ipc.references.remote import Proxy, check_attribute
from hal.ipc.wire import dials
from hal.ipc.wire.signals import GET

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.ipc.client.stats import Stats
    from hal.ipc.client.team import Team


class Endpoint(Facade["Team"]):
    """An object in another process. Thread-safe."""

    def _start(self, team: "Team") -> None:
        # First, so that Ctrl-C cannot leave it running with no owner.
        weakref.finalize(self, team.begin_close).atexit = False
        team.dispatcher.owner = weakref.ref(self)
        team.start()
        self._inner = team
        self._dispatcher, self._timeout = team.dispatcher, team.dispatcher.timeout

    @property
    def pid(self) -> int | None:
        """The id of the process that has the server's name.

        None if that is in a PID namespace that cannot be seen from here.
        """
        return self._inner.pid

    @property
    def pids(self) -> Sequence[int | None]:
        """The id of each process that runs calls. A process that is restarted gets a new id."""
        drivers = self._dispatcher.drivers
        living = [each for each in drivers if each.refusal is None]
        found = [(each.board, each.gauge.get(dials.PID)) for each in living or drivers]
        return [board.pid_here(pid) if pid else self.pid for board, pid in found]

    @property
    def proxy(self) -> Any:
        """A stand-in for the object: `proxy.forward(x)` is `call("forward", x)`."""
        return Proxy(self)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method and return its result, or for a generator a `RemoteIterator`."""
        return self._dispatcher.call(method, args, kwargs, None, self._timeout)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Like `call`, but return a future once the arguments are copied. It can be awaited."""
        return self._dispatcher.submit(method, args, kwargs, None, self._timeout)

    def broadcast(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run a method on every replica, and return their results in the order of `pids`.

        If some replicas fail, it waits for all to finish and then raises the first failure. The
        replicas that did not fail have still run the method.
        """
        futures: list[Future[Any]] = []
        try:
            self._submit_to_all(futures, method, args, kwargs)
            return _results_of(futures)
        finally:
            _cancel_all(futures)

    def get(self, name: str, /) -> Any:
        """Return one of the object's public attributes, as a call returns its result."""
        return self.call(GET, check_attribute(name))

    def with_timeout(self, call_timeout: float | None) -> Self:
        """Return the same endpoint, but with another `call_timeout`. Closing either closes both."""
        timeout, twin = check_call_timeout(call_timeout), object.__new__(type(self))
        # It holds this one, or dropping that would close it.
        vars(twin).update(vars(self), _timeout=timeout, _origin=self._dispatcher.owner())
        twin._inner = self._inner
        return twin

    def ping(self, timeout: float | None = 5.0) -> float:
        """Check that a serving process is alive, and return the seconds that the check took.

        It works even while a method is stuck. If there is no process, it raises what a call would.
        If the process is stopped, it raises CallTimeoutError after `timeout` seconds.
        """
        seconds: float = import_late("hal.ipc.client.health").ping(
            self._inner, check_timeout("timeout", timeout)
        )
        return seconds

    def stats(self) -> "Stats":
        """Return its counts and latencies. They are read from shared memory, so it never waits."""
        board = self._inner.board()
        if not self._dispatcher.is_reentered():
            self._dispatcher.catch_up()
        stats: Stats = import_late("hal.ipc.client.stats").stats_of(board)
        return stats

    def close(self, timeout: float | None = None) -> None:
        """Finish the calls already made, and end a worker or leave a server. Results stay valid.

        After `timeout` seconds, unfinished calls raise ClosedError, and a worker is killed.
        """
        limit = check_timeout("timeout", timeout)
        self._inner.close(None if limit == math.inf else limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:  # nobody is left to want the outstanding results
            self._inner.close_soon(0)

    def _submit_to_all(
        self, futures: "list[Future[Any]]", method: str, args: Any, kwargs: dict[str, Any]
    ) -> None:
        dispatcher = self._dispatcher
        self._inner.refresh(self._timeout)
        drivers = [each for each in dispatcher.drivers if each.refusal is None]
        for driver in drivers if len(drivers) > 1 else [None]:
            futures.append(dispatcher.submit_to(driver, method, args, kwargs, self._timeout))


def _results_of(futures: "list[Future[Any]]") -> list[Any]:
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def _cancel_all(futures: "list[Future[Any]]") -> None:
    while futures:
        futures.pop().cancel()

"""What a worker and a connection to a server both offer."""

import math
import weakref
from typing import TYPE_CHECKING, Any, Self

from hal._checks import check_timeout
from hal._facade import Facade
from hal.ipc.references.remote import Proxy, check_attribute
from hal.ipc.wire.signals import GET

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.ipc.client.supervisor import Supervisor


class Endpoint(Facade["Supervisor"]):
    """An object in another process. Thread-safe."""

    def _start(self, supervisor: "Supervisor") -> None:
        # First, so that Ctrl-C cannot leave it running with no owner.
        weakref.finalize(self, supervisor.begin_close).atexit = False
        supervisor.driver.owner = weakref.ref(self)
        supervisor.start()
        self._inner = supervisor
        self._driver = supervisor.driver

    @property
    def pid(self) -> int:
        """The serving process's id. It changes on a restart."""
        return self._inner.pid

    @property
    def proxy(self) -> Any:
        """A stand-in for the object: `proxy.forward(x)` is `call("forward", x)`."""
        return Proxy(self)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method and return its result. Arguments and results are trees."""
        return self._driver.call(method, args, kwargs)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Like `call`, but return a future, which can be awaited, once the arguments are copied."""
        return self._driver.submit(method, args, kwargs)

    def get(self, name: str, /) -> Any:
        """Return one of the object's public attributes, as a call returns its result."""
        return self.call(GET, check_attribute(name))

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


def check_call_timeout(seconds: object, name: str = "call_timeout") -> float:
    if (timeout := check_timeout(name, seconds)) == 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit.")
    return timeout

"""`spawn`, and the worker that it returns."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from hal._checks import check_public, check_timeout
from hal.plugin.discovery import host_hooks

if TYPE_CHECKING:
    from concurrent.futures import Future

    from hal.ipc.supervisor import Supervisor


class Worker:
    """An object in a process of its own. Thread-safe; its calls run one at a time, in order."""

    def __init__(self, supervisor: "Supervisor", name: str) -> None:
        self._supervisor = supervisor
        self._client = supervisor.client
        self._name = name
        weakref.finalize(self, supervisor.begin_close).atexit = False

    @property
    def pid(self) -> int:
        """The serving process's id. It changes on a restart."""
        return self._supervisor.pid

    @property
    def proxy(self) -> Any:
        """A stand-in for the object: `proxy.forward(x)` is `call("forward", x)`."""
        return _Proxy(self)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method and return its result. Arguments and results are trees."""
        return self._client.call(method, args, kwargs)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Like `call`, but return a future as soon as the arguments have been copied."""
        return self._client.submit(method, args, kwargs)

    def close(self, timeout: float | None = None) -> None:
        """Finish the calls already made, and end the process. Results stay valid.

        After `timeout` seconds the process is killed, and unfinished calls raise ClosedError.
        """
        limit = check_timeout("timeout", timeout)
        self._supervisor.close(None if limit == math.inf else limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:  # nobody is left to want the outstanding results
            self._supervisor.close_soon(0)

    def __reduce__(self) -> Any:
        raise TypeError("A worker belongs to the process that spawned it, and cannot be pickled.")

    def __repr__(self) -> str:
        state = "" if self._client.refusal is None else ", ended"
        return f"<hal.Worker {self._name}, pid {self.pid}{state}>"


class _Proxy:
    __slots__ = ("_worker",)

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Callable[..., Any]:
        # Notebooks and pickle probe for private names, which must not turn into calls.
        check_public(method)
        return functools.partial(self._worker.call, method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._worker.call("__call__", *args, **kwargs)

    def __repr__(self) -> str:
        return f"<proxy of {self._worker!r}>"


def spawn(
    factory: Callable[..., Any],
    /,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    call_timeout: float | None = None,
    restart: bool = False,
) -> Worker:
    """Make `factory(*args, **kwargs)` in a new process, and return once it is ready for calls.

    A call that runs for longer than `call_timeout` seconds raises CallTimeoutError, and the worker
    is killed. With `restart`, a fresh worker takes over from a dead one, along with the calls that
    had not started. The worker ends when this process does.
    """
    if not callable(factory):
        raise TypeError(f"spawn takes a class, or a function that makes one, not {factory!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(value,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    timeout = check_timeout("call_timeout", call_timeout)
    if timeout == 0:
        raise ValueError("call_timeout must be more than 0 seconds, or None for no limit.")
    host_hooks()
    # Imported here, so that a worker, which imports this package, need not pay for them.
    from hal.ipc.recipe import write_recipe
    from hal.ipc.supervisor import Supervisor

    supervisor = Supervisor(write_recipe(factory, tuple(args), kwargs or {}), timeout, restart)
    supervisor.start()
    return Worker(supervisor, getattr(factory, "__qualname__", type(factory).__name__))

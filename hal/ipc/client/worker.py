"""`spawn`, and the worker that it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hal.ipc.client.endpoint import Endpoint, check_call_timeout
from hal.plugin.discovery import host_hooks

if TYPE_CHECKING:
    from hal.ipc.client.supervisor import Supervisor


class Worker(Endpoint):
    """An object in a process of its own. Thread-safe; its calls run one at a time, in order."""

    def __init__(self, supervisor: "Supervisor", name: str) -> None:
        self._name = name
        self._start(supervisor)

    def __reduce__(self) -> Any:
        raise TypeError("A worker belongs to the process that spawned it, and cannot be pickled.")

    def __repr__(self) -> str:
        state = "" if self._driver.refusal is None else ", ended"
        return f"<hal.Worker {self._name}, pid {self.pid}{state}>"


def spawn(
    factory: Callable[..., Any],
    /,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    call_timeout: float | None = None,
    restart: bool = False,
    env: Mapping[str, str | None] | None = None,
    start_timeout: float | None = None,
) -> Worker:
    """Make `factory(*args, **kwargs)` in a new process, and return once it is ready for calls.

    A call that runs for longer than `call_timeout` seconds raises CallTimeoutError, and the worker
    is killed. With `restart`, a fresh worker takes over from a dead one, along with the calls that
    had not started. The worker ends when this process does.

    `env` changes its environment: None removes a variable. A start that takes longer than
    `start_timeout` seconds raises CallTimeoutError.
    """
    if not callable(factory):
        raise TypeError(f"spawn takes a class, or a function that makes one, not {factory!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(value,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    timeout = check_call_timeout(call_timeout)
    patience = check_call_timeout(start_timeout, "start_timeout")
    _check_environment(env)
    host_hooks()
    # Imported here, so that a worker, which imports this package, need not pay for them.
    from hal.ipc.client.parent import Parent
    from hal.ipc.client.process import Surroundings
    from hal.ipc.client.recipe import write_recipe

    remedy = "Open files, locks and the like in the constructor instead."
    recipe = write_recipe(
        factory, tuple(args), kwargs or {}, f"{factory!r} and its arguments", remedy
    )
    supervisor = Parent(recipe, timeout, restart, Surroundings(env or {}), patience)
    return Worker(supervisor, getattr(factory, "__qualname__", type(factory).__name__))


def _check_environment(env: object) -> None:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a dict of variables, not {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str | None)):
            raise TypeError(f"env has {name!r}: {value!r}. A name and its value must be str.")
        if not name or "=" in name or "\0" in name + (value or ""):
            raise ValueError(f"env has {name!r}: {value!r}, which no environment can hold.")

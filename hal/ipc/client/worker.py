"""`spawn`, and the worker that it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from hal._checks import check_call_timeout, check_limit, check_positive
from hal.ipc.client.endpoint import Endpoint
from hal.plugin.discovery import host_hooks

if TYPE_CHECKING:
    from hal.ipc.client.parent import Plan
    from hal.ipc.client.team import Team


class Worker(Endpoint):
    """An object in a process of its own, or in several. Thread-safe.

    Each process runs its plain calls one at a time, in order.
    """

    def __init__(self, team: "Team", name: str) -> None:
        self._name = name
        self._start(team)

    @property
    def pid(self) -> int:
        """The id of the worker, or of its first replica."""
        return cast(int, super().pid)

    @property
    def pids(self) -> list[int]:
        """The id of each process that runs calls. A process that is restarted gets a new id."""
        return cast(list[int], super().pids)

    def __reduce__(self) -> Any:
        raise TypeError("A worker belongs to the process that spawned it, and cannot be pickled.")

    def __repr__(self) -> str:
        state = ", ended" * all(each.refusal is not None for each in self._dispatcher.drivers)
        pids = f"pid{'s' * (len(self.pids) > 1)} {', '.join(map(str, self.pids))}"
        return f"<hal.Worker {self._name}, {pids}{state}>"


def spawn(
    factory: Callable[..., Any],
    /,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    call_timeout: float | None = None,
    restart: bool | None = None,
    env: Mapping[str, str | None] | None = None,
    start_timeout: float | None = None,
    replicas: int | None = None,
    max_queued: int | None = None,
) -> Worker:
    """Make `factory(*args, **kwargs)` in a new process, and return once it is ready for calls.

    A call that runs for longer than `call_timeout` seconds raises CallTimeoutError, and the worker
    is killed. With `restart`, a fresh worker takes over from a dead one, along with the calls that
    had not started. The worker ends when this process does.

    `env` changes its environment: None removes a variable. A start that takes longer than
    `start_timeout` seconds raises CallTimeoutError.

    With `replicas`, that many processes are started, and a call goes to the least busy. One that
    dies is replaced at once, unless `restart` is False. While `max_queued` calls are waiting to
    begin, a further call raises OverloadedError.
    """
    args, kwargs = check_factory("spawn", factory, args, kwargs)
    timeout, most = check_call_timeout(call_timeout), check_limit("max_queued", max_queued)
    count = 0 if replicas is None else check_positive("replicas", replicas)
    restart = count > 0 if restart is None else restart
    plan = plan_of(factory, (factory, args, kwargs), restart, env, start_timeout)
    # Imported here, so that a worker, which imports this package, need not pay for them.
    from hal.ipc.client.dispatcher import Dispatcher
    from hal.ipc.client.parent import Parent
    from hal.ipc.client.replica import Replica
    from hal.ipc.client.team import Team
    from hal.ipc.wire.board import Board, Terms

    team = Team(Dispatcher(timeout, is_shared=False, allow_pickle=True))
    board, kind = Board.for_workers(Terms(count, max_queued=most)), Replica if count else Parent
    team.enlist([kind(team.dispatcher, board, index, plan) for index in range(count or 1)])
    return Worker(team, getattr(factory, "__qualname__", type(factory).__name__))


def check_factory(
    subject: str, factory: object, args: object, kwargs: object
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if not callable(factory):
        raise TypeError(f"{subject} takes a class, or a function that makes one, not {factory!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(value,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    return tuple(args), kwargs or {}


def plan_of(
    factory: object,
    making: tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]],
    restart: bool,
    env: Mapping[str, str | None] | None,
    start_timeout: float | None,
) -> "Plan":
    """`making` is what the worker calls, with its arguments. Errors name the user's `factory`."""
    patience = check_call_timeout(start_timeout, "start_timeout")
    _check_environment(env)
    host_hooks()
    from hal.ipc.client.parent import Plan
    from hal.ipc.client.process import Surroundings
    from hal.ipc.client.recipe import write_recipe

    remedy = "Open files, locks and the like in the constructor instead."
    recipe = write_recipe(*making, f"{factory!r} and its arguments", remedy)
    return Plan(recipe, Surroundings(env or {}), restart, patience)


def _check_environment(env: object) -> None:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a dict of variables, not {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str | None)):
            raise TypeError(f"env has {name!r}: {value!r}. A name and its value must be str.")
        if not name or "=" in name or "\0" in name + (value or ""):
            raise ValueError(f"env has {name!r}: {value!r}, which no environment can hold.")

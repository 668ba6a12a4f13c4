"""Objects that stay in the server, and the handles by which a client uses them."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from hal._checks import check_public
from hal._facade import Facade, inner_of
from hal._threads import FREE_THREADED
from hal.errors import ClosedError
from hal.ipc.wire.signals import GET

if TYPE_CHECKING:
    from concurrent.futures import Future


class Kept:
    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"<hal.remote of a {type(self.value).__name__}>"


def remote(value: object) -> Any:
    """In a method's result: leave `value` in this process, and give the caller a `RemoteObject`."""
    return Kept(value)


class Token:
    """An object's name on one link. Calls hold it, so it outlasts `release` until they are sent."""

    __slots__ = ("ledger", "value")

    def __init__(self, value: int, ledger: Any) -> None:
        self.value, self.ledger = value, ledger

    def __del__(self) -> None:
        self.ledger.release(self.value)


class RemoteObject(Facade[Token | None]):
    """A handle to an object in a worker or a server. As an argument, it arrives as that object.

    The object is let go when the handle is released or dropped, or its client closes or dies.
    """

    def __init__(self, token: Token, type_name: str, dispatcher: Any, owner: object) -> None:
        self._inner = token
        self._type_name, self._dispatcher = type_name, dispatcher
        self._owner = owner  # or dropping the worker would close it

    @property
    def proxy(self) -> Any:
        """A stand-in for the object: `proxy.next(x)` is `call("next", x)`."""
        return Proxy(self)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run one of the object's public methods, and return its result."""
        return self._dispatcher.call(method, args, kwargs, self)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        """Like `call`, but return a future as soon as the arguments have been copied."""
        future: Future[Any] = self._dispatcher.submit(method, args, kwargs, self)
        return future

    def get(self, name: str, /) -> Any:
        """Return one of the object's public attributes."""
        return self.call(GET, check_attribute(name))

    def release(self) -> None:
        """Let the object go, after the calls that have been made already."""
        self._inner = self._owner = None
        for driver in self._dispatcher.drivers if FREE_THREADED else ():
            driver.wake.put(None)  # if its supervisor made the token, only that can free it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> Any:
        raise TypeError("A RemoteObject belongs to the client that got it, and cannot be pickled.")

    def __repr__(self) -> str:
        return f"<hal.RemoteObject {self._type_name}{', released' if self._inner is None else ''}>"


def token_of(handle: RemoteObject) -> Token:
    if (token := inner_of(handle)) is None:
        raise ClosedError(f"The handle has been released: {handle!r}.")
    return token


def check_attribute(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"get takes an attribute's name, not {name!r}.")
    if name.startswith("_"):
        raise AttributeError(f"{name!r} is private, and only public attributes may be read.")
    return name


class _Method(functools.partial[Any]):
    def __bool__(self) -> bool:
        if self.func(GET, name := self.args[0], True):
            return True
        raise TypeError(f"proxy.{name} is an attribute, and not a method. Use get({name!r}).")


class Proxy:
    __slots__ = ("_callee",)

    def __init__(self, callee: Any) -> None:
        self._callee = callee

    def __getattr__(self, method: str) -> Callable[..., Any]:
        # Notebooks and pickle probe for private names, which must not turn into calls.
        check_public(method)
        return _Method(self._callee.call, method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._callee.call("__call__", *args, **kwargs)

    def __repr__(self) -> str:
        return f"<proxy of {self._callee!r}>"

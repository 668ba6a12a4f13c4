"""A first look at the object that is to be served."""

import contextlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from hal.ipc.server.batched import Batched


def check_target(target: object) -> set[bytes]:
    """Return the names of its class's batched methods. None of its own code runs."""
    is_lifespan = type(target).__module__ == contextlib.__name__ and hasattr(target, "__aenter__")
    if inspect.iscoroutine(target) or is_lifespan:
        getattr(target, "close", bool)()
        raise TypeError(
            "The object to serve cannot be made by an async function. Make it in a plain one, and "
            "open what needs an event loop in an async method."
        )
    names = set()
    for cls in type(target).__mro__:
        for name, member in vars(cls).items():
            found = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(found) is Batched:
                names.add(name.encode())
            elif type(found) is FunctionType and type(_beneath(found)) is Batched:
                raise TypeError(
                    f"{cls.__qualname__}.{name} would never be batched, since a decorator hides "
                    "that it is. Write @hal.batched above the others."
                )
    return names


def _beneath(function: Callable[..., Any]) -> object:
    return inspect.unwrap(function, stop=lambda each: type(each) is not FunctionType)

"""Checks of arguments, and of limits, that several public functions share."""

import math
import numbers
import operator
import threading
from collections.abc import Iterable
from typing import Any

MAX_NAME_BYTES = 200


def check_timeout(name: str, seconds: object) -> float:
    """Return `seconds` as a float, with infinity for no limit."""
    if seconds is None:
        return math.inf
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {seconds!r}.")
    limit = float(seconds)
    if not limit >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, or None for no limit, not {seconds}.")
    return math.inf if limit > threading.TIMEOUT_MAX else limit


def check_count(name: str, count: Any) -> int:
    try:
        number = operator.index(count)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {count!r}.") from None
    if number < 0:
        raise ValueError(f"{name} must be 0 or more, not {number}.")
    return number


def check_positive(name: str, count: Any) -> int:
    if (number := check_count(name, count)) < 1:
        raise ValueError(f"{name} must be 1 or more, not {count}.")
    return number


def check_limit(name: str, count: Any) -> float:
    """Return a count, with infinity for None."""
    return math.inf if count is None else check_count(name, count)


def check_call_timeout(seconds: object, name: str = "call_timeout") -> float:
    if (timeout := check_timeout(name, seconds)) == 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit.")
    return timeout


def check_name(noun: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A {noun}'s name must be a str, not {type(name).__name__}.")
    if not name or not name.isprintable():
        raise ValueError(f"A {noun}'s name must be printable text, and {name[:80]!r} is not.")
    if (size := len(name.encode())) > MAX_NAME_BYTES:
        raise ValueError(f"A {noun}'s name may take {MAX_NAME_BYTES} bytes of UTF-8, not {size}.")


def check_public(method: str) -> None:
    if method.startswith("_") and method != "__call__":
        raise AttributeError(f"{method!r} is private, and only public methods may be called.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or "" if none is near."""
    import difflib  # only an error needs it

    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else ""


def descriptor_allowance() -> int:
    """How many descriptors one kind of thing may keep, if it can do without: an eighth of all."""
    import resource  # which other systems lack, and they must get as far as their own error

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8

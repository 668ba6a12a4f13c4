"""A task as the arguments of a call, and its outcome as the result. Both go as pickle would.

Plain values and ordinary arrays arrive just the same without a pickle, and so they get none.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hal._importing import import_late
from hal._native.terms import PLAIN_TYPES
from hal.errors import HalError
from hal.ipc.references.leaves import share
from hal.ipc.server import child
from hal.ipc.wire.exceptions import annotate, describe_exception, rebuild_exception
from hal.tree import pickling
from hal.tree.definitions import is_per_process, namespace_of
from hal.tree.kinds import Pickled

_OUTWARD = pickling.Policy(share=share)


def describe_task(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, tuple[Any, ...]]:
    """Return a method of `Runner`, and its arguments."""
    try:
        if not pickling.is_bare_function(function):
            return "run", (None, *pickling.dump((function, args, kwargs), _OUTWARD))
        definition = pickling.define(function, _OUTWARD)
        if not kwargs and all(map(_is_simple, args)):
            return "call", (*definition, *args)
        return "run", (definition, *pickling.dump((None, args, kwargs), _OUTWARD))
    except MemoryError:
        raise
    except Exception as error:
        raise _unsendable(function, args, kwargs, error) from error


def outcome_of(reply: Any) -> tuple[bool, Any]:
    """Say whether the task failed, with its exception or its result."""
    if type(reply) is tuple:
        try:
            return False, Pickled.make(list(reply))
        except (HalError, MemoryError) as error:
            return True, error
    return (True, _exception_of(*reply)) if type(reply) is list else (False, reply)


def run_chunk(function: Callable[..., Any], chunk: tuple[tuple[Any, ...], ...]) -> list[Any]:
    return [function(*args) for args in chunk]


class Habits(NamedTuple):
    """What a script counts on in a worker of ProcessPoolExecutor."""

    argv: list[str]
    #: By which a multiprocessing manager's proxies connect.
    authkey: bytes
    has_handlers: bool

    @classmethod
    def of_this_process(cls) -> "Habits":
        return cls(sys.argv, bytes(_multiprocessing_self().authkey), bool(logging.root.handlers))


def _multiprocessing_self() -> Any:
    return import_late("multiprocessing").current_process()


class Runner:
    """The object in each of an executor's workers."""

    def __init__(
        self, initializer: Callable[..., object] | None, args: tuple[Any, ...], habits: "Habits"
    ) -> None:
        assert child.parent_origin is not None
        self._homeward = pickling.Policy(receiver=child.parent_origin)
        self._own_main = sys.modules["__main__"]  # which is running
        sys.modules["__main__"] = namespace_of(child.parent_origin).module
        sys.argv[:] = habits.argv
        process = _multiprocessing_self()
        process.authkey, process.name = habits.authkey, f"Worker-{os.getpid()}"
        if habits.has_handlers:  # so that `basicConfig` does nothing, as in the parent
            logging.root.addHandler(logging.NullHandler())
        if initializer is not None:
            initializer(*args)

    def call(self, number: int, data: Any, arrays: list[Any], /, *args: Any) -> Any:
        try:
            return self._reply(pickling.defined(number, data, arrays)(*args))
        except BaseException as error:
            return self._report(error)

    def run(self, definition: pickling.Definition | None, /, *parts: Any) -> Any:
        try:
            known = None if definition is None else pickling.defined(*definition)
            function, args, kwargs = Pickled.make(list(parts))
            function = function if known is None else known
            return self._reply(function(*args, **kwargs))
        except BaseException as error:
            return self._report(error)

    def _reply(self, result: Any) -> Any:
        if _is_simple(result):
            return result
        try:
            return tuple(pickling.dump(result, self._homeward))
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(f"The task's result cannot be pickled: {error}") from error

    def _report(self, error: BaseException) -> list[Any]:
        try:
            parts = tuple(pickling.dump(error, self._homeward))
        except Exception:
            parts = None
        return [describe_exception(error, False, True), parts]


def _is_simple(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.flags.fnc and pickling.is_storable(value.dtype)
    return type(value) in PLAIN_TYPES


def _exception_of(report: dict[str, Any], parts: Any) -> BaseException:
    """The exception itself, unless its pickle does not load, as is true of many."""
    rebuilt = rebuild_exception(report, True)
    is_lost, error = (True, None) if parts is None else outcome_of(parts)
    if is_lost or not isinstance(error, BaseException):
        return rebuilt
    annotate(error, report, rebuilt.__cause__)
    return error


def _unsendable(function: Any, args: Any, kwargs: Any, error: Exception) -> TypeError:
    names, code = getattr(function, "__globals__", {}), getattr(function, "__code__", None)
    is_by_value = getattr(function, "__module__", None) == "__main__"
    used = [name for name in code.co_names if name in names] if code and is_by_value else []
    parts = {f"The global {name}": names[name] for name in used if not is_per_process(names[name])}
    parts["The task's function"] = function
    parts |= {f"args[{index}]": value for index, value in enumerate(args)}
    parts |= {f"kwargs[{name!r}]": value for name, value in kwargs.items()}
    for label, part in parts.items():
        try:
            pickling.dump(part, _OUTWARD)
        except Exception:
            return TypeError(f"{label}, a {type(part).__name__}, cannot be pickled: {error}")
    return TypeError(f"The task cannot be pickled: {error}")

"""Exceptions as trees, to be raised again in the caller."""

import builtins
import contextlib
import functools
import pickle
import traceback
from typing import Any

import hal.errors as errors
from hal._native.terms import PLAIN_TYPES
from hal.errors import CallTimeoutError, ClosedError, OverloadedError, RemoteError, WorkerDiedError
from hal.tree.messages import pack
from hal.tree.records import look_up

#: These stay plain RemoteErrors, so that a caller can tell a method's from its own.
_THE_CALLERS_OWN = (CallTimeoutError, ClosedError, OverloadedError, WorkerDiedError)
_MOST_CAUSES = 8


def describe_exception(
    error: BaseException, is_own: bool = False, allow_pickle: bool = False, depth: int = 0
) -> dict[str, Any]:
    """`is_own` means that it came from carrying the call, and not from the method."""
    cls = vars(type(error)).get("_origin", type(error))
    base: Any = next(each for each in cls.__mro__ if vars(builtins).get(each.__name__) is each)
    try:
        text = str(error)
    except Exception:
        text = "<no message: its __str__ failed>"
    report: dict[str, Any] = {
        "type": cls.__qualname__ if cls.__module__ == "builtins" else _full_name(cls),
        "text": text,
        "traceback": "".join(traceback.format_exception(error)),
        "own": is_own,
        "base": None,
        "cause": None,
    }
    if cls is not type(error):  # it has come from another process already
        report["type"], _, report["text"] = text.partition(": ")

    def describe(other: BaseException, depth: int) -> dict[str, Any]:
        return describe_exception(other, False, allow_pickle, depth)

    if error.__cause__ is not None and depth < _MOST_CAUSES:
        report["cause"] = describe(error.__cause__, depth + 1)
    # Not KeyboardInterrupt and its like, which would pass for the caller's own.
    if isinstance(error, Exception) and not isinstance(error, _THE_CALLERS_OWN):
        # Not .args, which lacks an OSError's file name.
        _, arguments, *state = base.__reduce__(error)
        report["members"] = None
        if isinstance(error, ExceptionGroup):
            arguments = (error.message,)
            report["members"] = [describe(member, depth) for member in error.exceptions]
        report["base"] = base.__name__
        report["class"] = cls.__module__, cls.__qualname__, _pickle_of(cls, allow_pickle)
        report["args"] = [_describe_value(each, allow_pickle) for each in arguments]
        report["attributes"] = {
            name: _describe_value(value, allow_pickle)
            for name, value in _attributes_of(error, *state).items()
        }
    return report


def _attributes_of(error: Exception, state: Any = None) -> dict[str, Any]:
    slots = object.__getstate__(error) if hasattr(error, "__slots__") else None
    found = dict(state or {}) | (slots[1] if isinstance(slots, tuple) else {})
    return {name: value for name, value in found.items() if _is_attribute(name)}


def _is_attribute(name: object) -> bool:
    return type(name) is str and not name.startswith("__") and name != "_report"


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _pickle_of(value: Any, allow_pickle: bool) -> bytes | None:
    is_known = type(value) in PLAIN_TYPES or (
        isinstance(value, type) and value.__module__ in ("builtins", errors.__name__)
    )
    if allow_pickle and not is_known:
        from hal.tree.pickling import dumps

        with contextlib.suppress(Exception):
            return dumps(value)
    return None


def _describe_value(value: Any, allow_pickle: bool) -> tuple[Any, bytes | None]:
    """The value if it is a tree, and else its text, with its pickle if that says more."""
    with contextlib.suppress(Exception):
        pack({"args": [(value,)]}, "error")
        return value, None
    try:
        text = str(value)
    except Exception:
        text = object.__repr__(value)
    return text, _pickle_of(value, allow_pickle)


def rebuild_exception(report: dict[str, Any], allow_pickle: bool = False) -> Exception:
    if {type(report[key]) for key in ("type", "text", "traceback")} != {str}:
        raise ValueError("the report of an exception is damaged")
    error: Any = _as_itself(report, allow_pickle)
    if error is None:
        error = RemoteError(_message_of(report))
    if isinstance(error, RemoteError):
        vars(error)["remote_type"] = report["type"]
    cause = report["cause"] and rebuild_exception(report["cause"], allow_pickle)
    vars(error)["remote_traceback"] = report["traceback"]
    annotate(error, report, cause)
    rebuilt: Exception = error
    return as_own(rebuilt) if report["own"] else rebuilt


def annotate(error: BaseException, report: dict[str, Any], cause: BaseException | None) -> None:
    """Past its class's own methods, since it may be frozen."""
    notes = vars(error).get("__notes__")
    note = f"\nRaised in the worker:\n{report['traceback'].rstrip()}"
    vars(error)["__notes__"] = [*notes, note] if isinstance(notes, list) else [note]
    if cause is not None:
        BaseException.__setattr__(error, "__cause__", cause)


def as_own(error: Exception) -> Exception:
    """Turn a RemoteError that stands for one of plughal's errors into that error."""
    module, _, name = vars(error).get("remote_type", "").rpartition(".")
    if module != errors.__name__ or name not in errors.__all__:
        return error
    own: Exception = getattr(errors, name)(str(error).partition(": ")[2])
    own.__notes__ = list(error.__notes__)
    return own


def _message_of(report: dict[str, Any]) -> str:
    return ": ".join(filter(None, (report["type"], report["text"])))


def _as_itself(report: dict[str, Any], allow_pickle: bool) -> Exception | None:
    """No __init__ but a built-in one runs, since a class's own may take other arguments."""
    base = getattr(builtins, report["base"] or "", None)
    if not (isinstance(base, type) and issubclass(base, Exception)):
        return None
    module, name, data = report["class"]
    cls = _unpickled((look_up(module, name), data), allow_pickle)
    if not (isinstance(cls, type) and issubclass(cls, base)) or issubclass(cls, _THE_CALLERS_OWN):
        cls = base
    arguments = [_unpickled(each, allow_pickle) for each in report["args"]]
    if report["members"] is not None:
        arguments.append([rebuild_exception(each, allow_pickle) for each in report["members"]])
    is_builtin = report["type"] == base.__name__
    kind: Any
    for kind in (cls, base):
        # A class may be final, and the arguments may have been changed after it was made.
        with contextlib.suppress(Exception):
            error = base.__new__(kind if is_builtin else _with_remote(kind), *arguments)
            base.__init__(error, *arguments)
            break
    else:
        return None
    for key, value in report["attributes"].items():
        if _is_attribute(key):
            with contextlib.suppress(Exception):
                BaseException.__setattr__(error, key, _unpickled(value, allow_pickle))
    if not is_builtin:
        vars(error)["_report"] = report, allow_pickle
    return error


def _unpickled(described: tuple[Any, bytes | None], allow_pickle: bool) -> Any:
    fallback, data = described
    if data is not None and allow_pickle:
        with contextlib.suppress(Exception):
            return pickle.loads(data)
    return fallback


@functools.lru_cache(maxsize=256)
def _with_remote(cls: type[Exception]) -> type[Exception]:
    def describe(error: Any) -> str:
        report = vars(error).get("_report")
        return cls.__str__(error) if report is None else _message_of(report[0])

    def reduce(error: Any) -> Any:
        return rebuild_exception, vars(error)["_report"]

    members = {"_origin": cls, "__str__": describe, "__reduce__": reduce}
    members["__setattr__"] = BaseException.__setattr__  # `contextlib` sets a traceback
    if issubclass(RemoteError, cls):
        return type("RemoteError", (RemoteError,), members | {"__module__": errors.__name__})
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    bases = (cls,) if issubclass(cls, RemoteError) else (cls, RemoteError)
    return type(cls.__name__, bases, members)

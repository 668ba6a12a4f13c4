"""Exceptions as trees, to be raised again in the caller."""

import builtins
import contextlib
import traceback
from typing import Any

import hal.errors as errors
from hal.errors import HalError, RemoteError
from hal.tree.messages import pack


def describe_exception(error: BaseException, is_own: bool = False) -> dict[str, Any]:
    """`is_own` means that it came from carrying the call, and not from the method."""
    cls = type(error)
    # Not KeyboardInterrupt and its like, which would pass for the caller's own.
    builtin = getattr(builtins, cls.__name__, None) is cls and isinstance(error, Exception)
    try:
        text = str(error)
    except Exception:
        text = "<no message: its __str__ failed>"
    report: dict[str, Any] = {
        "type": cls.__qualname__ if cls.__module__ == "builtins" else _full_name(cls),
        "text": text,
        "traceback": "".join(traceback.format_exception(error)),
        "args": None,
        "members": None,
        "own": is_own,
    }
    if builtin and isinstance(error, ExceptionGroup):
        report["args"] = (error.message,)
        report["members"] = [describe_exception(member) for member in error.exceptions]
    elif builtin:
        # Not .args, which lacks an OSError's file name.
        arguments: Any = error.__reduce__()[1]
        report["args"] = tuple(map(_plain, arguments))
    return report


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _plain(argument: Any) -> Any:
    """The argument itself if it is a tree, and else its text."""
    with contextlib.suppress(TypeError, ValueError, HalError):
        pack({"args": (argument,)}, "error")
        return argument
    try:
        return str(argument)
    except Exception:
        return object.__repr__(argument)


def rebuild_exception(report: dict[str, Any]) -> Exception:
    error: Any = _as_builtin(report)
    if error is None:
        error = RemoteError(": ".join(filter(None, (report["type"], report["text"]))))
        error.remote_type = report["type"]
    error.remote_traceback = report["traceback"]
    error.add_note(f"\nRaised in the worker:\n{report['traceback'].rstrip()}")
    rebuilt: Exception = error
    return as_own(rebuilt) if report["own"] else rebuilt


def as_own(error: Exception) -> Exception:
    """Turn a RemoteError that stands for one of plughal's errors into that error."""
    module, _, name = getattr(error, "remote_type", "").rpartition(".")
    if module != errors.__name__ or name not in errors.__all__:
        return error
    own: Exception = getattr(errors, name)(str(error).partition(": ")[2])
    own.__notes__ = list(error.__notes__)
    return own


def _as_builtin(report: dict[str, Any]) -> Exception | None:
    cls, arguments = getattr(builtins, report["type"], None), report["args"]
    if arguments is None or not (isinstance(cls, type) and issubclass(cls, Exception)):
        return None
    if report["members"] is not None:
        arguments = (*arguments, [rebuild_exception(member) for member in report["members"]])
    try:
        return cls(*arguments)
    except TypeError:  # its arguments were changed after it was made
        return None

"""Keeping an exception for as long as its stream, without the frames that it passed through.

Their variables would keep tensors, and the stream itself, alive.
"""

import copy
import traceback
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)
_HEADING = "It was first raised here:\n"


def detach(error: _Error) -> _Error:
    """Turn the tracebacks of an exception and its causes into notes."""
    links: list[BaseException | None] = [error]
    seen = set()
    while links:
        if (link := links.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        notes = getattr(link, "__notes__", ())
        if link.__traceback__ and not any(str(note).startswith(_HEADING) for note in notes):
            where = "".join(traceback.format_tb(link.__traceback__)).rstrip()
            vars(link)["__notes__"] = [*notes, _HEADING + where]
        BaseException.with_traceback(link, None)
        links += [link.__cause__, link.__context__, *getattr(link, "exceptions", ())]
    return error


def twin_of(error: _Error) -> _Error:
    """A copy to raise, since raising attaches the caller's frames."""
    try:
        twin = copy.copy(error)
    except Exception:  # its constructor does not take its own `args`
        twin = type(error).__new__(type(error))
    for name in ("args", "__cause__", "__context__", "__suppress_context__"):
        BaseException.__setattr__(twin, name, getattr(error, name))
    vars(twin).update(vars(error), __notes__=list(getattr(error, "__notes__", ())))
    return twin

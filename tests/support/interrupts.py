"""Ctrl-C at each place where it can come, one place at a time."""

import faulthandler
import sys
import threading
from pathlib import Path

import hal

_PATIENCE_SECONDS = 30
_TESTS = str(Path(__file__).parent.parent)
_TAKES_LOCKS = ("concurrent.futures._base", "contextlib", "threading", "weakref")
_CORE = str(Path(hal.__file__).parent)


def may_be_interrupted(frame, event):
    """Python runs a signal handler as it enters a function, and as a C function returns.

    A profiler is not told when the compiled ring returns, so its hook's return stands for that.
    """
    if event == "return":
        return frame.f_code.co_name in ("hal_send", "hal_recv")
    return event in ("call", "c_return")


def interrupted_runs(work):
    """Run `work` until it has been interrupted at each place that it reaches. Yield the places.

    A place is where a signal's handler may run, with the line of ours that led to it.
    """
    seen, places = set(), []

    def interrupt(frame, event, argument):
        place = may_be_interrupted(frame, event) and _place(frame, event)
        if place and place not in seen:
            seen.add(place)
            places.append(f"{event} in {frame}, from {frame.f_back}")
            raise KeyboardInterrupt

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # as in a finalizer
    try:
        while True:
            places.clear()
            try:
                sys.setprofile(interrupt)
                work()
            except KeyboardInterrupt:
                pass
            except Exception as error:
                sys.setprofile(None)
                error.add_note(f"It was interrupted at:\n{places and places[0]}")
                raise
            finally:
                sys.setprofile(None)
            if not places:
                return
            yield places[0]
    finally:
        sys.unraisablehook = hook


def _place(frame, event):
    caller = frame.f_back
    while caller is not None and not _is_ours(caller):
        caller = caller.f_back
    if _is_test(frame) or caller is None:
        return None
    if not (_is_ours(frame) or frame.f_globals.get("__name__") in _TAKES_LOCKS):
        return caller.f_code, caller.f_lasti  # to us, all of another library's call is one place
    if (event, frame.f_code.co_name) == ("call", "__exit__") and _is_test(caller):
        return None  # a program's `with` that never reaches us, which no library can help
    return frame.f_code, frame.f_lasti, event, caller.f_code, caller.f_lasti


def _is_test(frame):
    return frame.f_code.co_filename.startswith(_TESTS)


def _is_ours(frame):
    file = frame.f_code.co_filename
    return file.startswith((_CORE, _TESTS)) or "/plughal_" in file


def on_another_thread(function, place=""):
    """A lock that an interrupt has left held would let its own thread in, but no other."""
    outcome = []

    def run():
        try:
            outcome.append((function(), None))
        except BaseException as error:
            outcome.append((None, error))

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(_PATIENCE_SECONDS)
    if not outcome:
        faulthandler.dump_traceback(sys.__stderr__)
        raise AssertionError(f"It hangs after an interrupt at:\n{place}")
    result, error = outcome.pop()
    if error is not None:
        error.add_note(f"It was interrupted at:\n{place}")
        raise error
    return result

"""The worker's side: make the object, then answer calls until the caller hangs up."""

import ctypes
import math
import os
import pickle
import signal
import sys
import traceback
from typing import Any, NoReturn

from hal.errors import ClosedError, NotFoundError
from hal.ipc.exceptions import describe_exception
from hal.ipc.link import CALL, ERROR, FAILED, RESULT, START, Link
from hal.ipc.message import Message
from hal.plugin.discovery import adopt_host, host_hooks

_PR_SET_PDEATHSIG = 1


class Server:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._target: Any = None

    def run(self) -> None:
        # Only `_answer` raises ClosedError for the link: a method's own is sent as a reply.
        try:
            while True:
                self._answer()
        except ClosedError:
            pass

    def _answer(self) -> None:
        link = self._link
        request = link.receive(math.inf)
        if request is None:
            return
        kind, number, name, tree = request
        try:
            if kind != CALL:
                self._control(kind, tree)
                result = None
            elif type(tree) is tuple:
                result = getattr(self._target, name.decode())(*tree)
            else:
                args = [tree.pop(key) for key in list(tree) if type(key) is int]
                result = getattr(self._target, name.decode())(*args, **tree)
                del args
            kind, reply = RESULT, Message(result, "result")
            del result
            slot = link.write(reply)
        except SystemExit as exit:
            _exit_now(exit.code)
        except BaseException as error:
            try:
                kind, reply = ERROR, Message(describe_exception(error), "error")
                slot = link.write(reply)
            except Exception:
                link.send_failure(number, traceback.format_exception_only(error)[0].strip())
                return
        # Let go before the signal, which tells the caller what is still leased.
        request = tree = None
        reply.arrays = []
        link.send(kind, number, b"", reply, slot)

    def _control(self, kind: int, tree: Any) -> None:
        if kind == FAILED:
            raise tree
        if kind == START:
            factory, args, kwargs = pickle.loads(tree)
            self._target = factory(*args, **kwargs)


def _exit_now(code: object) -> NoReturn:
    """A caller is waiting, and an orderly exit can take seconds or wait for threads for ever."""
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def main(host: str, address: str, parent: str) -> None:
    """The worker process's program."""
    # By the kernel, since a method may never let Python run again.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        return
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(line_buffering=True)  # or a crash would lose its last words
    adopt_host(host)
    hooks = host_hooks()
    try:
        link = Link(hooks, hooks.hal_connect(address), "the caller")
    except NotFoundError:
        return  # closed while this process was starting
    try:
        Server(link).run()
    finally:
        link.close()

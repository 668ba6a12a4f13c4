"""The worker's side: make the object, then answer calls until the caller hangs up."""

import ctypes
import gc
import math
import os
import pickle
import signal
import sys
from typing import Any, NoReturn

from hal.errors import ClosedError, NotFoundError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.server.session import Session
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import START
from hal.plugin.discovery import adopt_host, host_hooks

_PR_SET_PDEATHSIG = 1

#: What a trace calls this process, if it is a worker.
title = ""


class _Child(Session):
    def control(self, request: Received) -> Any:
        global title
        if request.kind != START:
            return super().control(request)
        factory, args, kwargs = pickle.loads(request.tree)
        named = factory if hasattr(factory, "__qualname__") else type(factory)
        title = f"worker {getattr(named, '__module__', '')}.{named.__qualname__}"
        self.target = factory(*args, **kwargs)
        return None

    def run(self) -> None:
        try:
            while True:
                self.serve(math.inf)
        except ClosedError:
            pass
        except SystemExit as exit:
            _exit_now(exit.code)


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
    global title
    title = "worker"
    # By the kernel, since a method may never let Python run again.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        return
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(line_buffering=True)  # or a crash would lose its last words
    adopt_host(host)
    hooks = host_hooks()
    gc.freeze()  # or its first pass would go over all that has been imported
    gc.enable()
    try:
        link = ReferenceLink(hooks, hooks.hal_connect(address), "the caller", is_server=True)
    except NotFoundError:
        return  # closed while this process was starting
    child = _Child(link, None, stops_on_ctrl_c=False)
    try:
        child.run()
    finally:
        child.close()

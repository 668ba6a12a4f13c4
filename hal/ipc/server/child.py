"""The worker's side: make the object, then answer calls until the caller hangs up."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
from typing import Any, NoReturn

from hal.errors import ClosedError, NotFoundError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.references.leaves import packer_for_parent
from hal.ipc.server.agenda import Agenda
from hal.ipc.server.replies import Replier
from hal.ipc.server.session import Session
from hal.ipc.server.targets import check_target
from hal.ipc.wire import logs
from hal.ipc.wire.board import Board
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import START
from hal.plugin.discovery import adopt_host, host_hooks
from hal.tree.definitions import namespace_of
from hal.tree.pickling import load

_PR_SET_PDEATHSIG = 1

#: What a trace calls this process, if it is a worker.
title = ""
#: Names the program that spawned it.
parent_origin: str | None = None


class _Child(Session):
    def control(self, request: Received) -> Any:
        global title, parent_origin
        if request.kind != START:
            return super().control(request)
        (origin, levels, data, arrays), (memory, nbytes, index) = request.tree
        parent_origin = origin
        logs.adopt_levels(levels)
        self.replier.packer = packer_for_parent(origin)
        #: The globals of the parent's script, which last even while none of its functions is here.
        self._namespace = namespace_of(origin)
        factory, args, kwargs, _ = load(data, arrays, [])
        named = factory if hasattr(factory, "__qualname__") else type(factory)
        title = f"worker {getattr(named, '__module__', '')}.{named.__qualname__}"
        board = Board.of_parent(memory.export, nbytes)
        self.target = factory(*args, **kwargs)
        self.link.later_names = check_target(self.target)
        self.replier.board, self.replier.gauge = board, board.gauges[index]
        return None


def _serve(child: _Child, agenda: Agenda) -> None:
    serve = child.serve
    while True:
        agenda.turn(serve)


def _exit_now(exit: BaseException) -> NoReturn:
    """A caller is waiting, and an orderly exit can take seconds or wait for threads for ever."""
    code = exit.code if isinstance(exit, SystemExit) else repr(exit)
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def main(host: str, address: str, parent: str, log: str) -> None:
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
    logs.forward(int(log))
    adopt_host(host)
    hooks = host_hooks()
    gc.freeze()  # or its first pass would go over all that has been imported
    gc.enable()
    try:
        link = ReferenceLink(hooks, hooks.hal_connect(address), "the caller", is_server=True)
    except NotFoundError:
        return  # closed while this process was starting
    agenda = Agenda(1, _exit_now)
    child = _Child(link, None, agenda, Replier(link, stops_on_ctrl_c=False, allow_pickle=True))
    try:
        with contextlib.suppress(ClosedError):
            _serve(child, agenda)
    except SystemExit as exit:
        _exit_now(exit)
    finally:
        child.close()
        agenda.stop()

"""A worker's process, as its parent sees it."""

import contextlib
import errno
import fcntl
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from hal._threads import start_daemon
from hal.errors import HalError, WorkerDiedError
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire.logs import Inlet
from hal.plugin import blocked_call
from hal.plugin.discovery import describe_host, host_hooks

_log = logging.getLogger("hal")

# Imports make no garbage, so the collector waits for `main`.
# A fresh interpreter, since GPU drivers do not survive fork. Ctrl-C is for the parent to act
# on, whoever passes it on: hence a handler, which unlike SIG_IGN is not inherited.
_PROGRAM = """\
import gc, signal, sys
gc.disable()
signal.signal(signal.SIGINT, lambda *_: None)
_, host, address, parent, log, *sys.path[:] = sys.argv
del sys.argv[1:]
from hal.ipc.server.child import main
main(host, address, parent, log)
"""


class Surroundings:
    """As they were at `spawn`, so that a restart gets the same GPU, files and modules."""

    def __init__(self, changes: Mapping[str, str | None]) -> None:
        variables = {**os.environ, **changes}
        self.environment = {name: value for name, value in variables.items() if value is not None}
        self.folder = _working_folder()
        self.path = [entry for entry in sys.path if isinstance(entry, str)]


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


class _Tripwire:
    """Kills a process group when it is closed, as it is if this process dies.

    Whichever end of a pipe is closed first, the kernel signals the owner of the other. Unlike a
    group's number, that owner cannot come to mean another group.
    """

    def __init__(self) -> None:
        self._ends = list(os.pipe())

    def aim(self, group: int) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def trip(self) -> None:
        if self._ends:
            os.write(self._ends[1], b"!")  # which does too, even if a fork still has the pipe
        self.close()

    def close(self) -> None:
        while self._ends:
            os.close(self._ends.pop())


class Process:
    """The kernel kills it when the *thread* that made it ends, so that thread must outlive it.

    It leads a process group, so its own children end with it, and signals to the parent's group
    pass it by.
    """

    def __init__(self, surroundings: Surroundings) -> None:
        if getattr(sys, "frozen", False):
            raise HalError(
                "A frozen program cannot spawn workers, since it has no Python to run them in. "
                "Start a second copy that calls hal.serve, and connect to that."
            )
        self._hooks = host_hooks()
        self._listener, address = self._hooks.hal_listen(None)
        self._lingered = False
        #: Known only once it is watched.
        self.has_died = False
        try:
            with _starting, contextlib.ExitStack() as undo:
                undo.callback(self._stop_listening)
                self._tripwire = undo.enter_context(contextlib.closing(_Tripwire()))
                self._logs = undo.enter_context(contextlib.closing(Inlet()))
                self._popen = _start(surroundings, address, self._logs.writer)
                undo.callback(self._popen.wait)
                undo.callback(self._popen.kill)
                self.pid = self._popen.pid
                self._tripwire.aim(self.pid)
                self._logs.start()
                _living.add(self)
                undo.pop_all()
        except OSError as error:
            remedy = " Close some files, or raise `ulimit -n`." * (error.errno == errno.EMFILE)
            remedy += blocked_call(error)
            raise HalError(
                f"Could not start a worker with {sys.executable}: {error}.{remedy}"
            ) from error
        _log.debug("Started worker %d", self.pid)

    def accept(self, timeout: float) -> ReferenceLink | None:
        """Return the link once the process has connected. Raises WorkerDiedError if it ended."""
        channel = self._hooks.hal_accept(self._listener, self.pid, timeout)
        if channel is not None:
            self._stop_listening()
            return ReferenceLink(self._hooks, channel, f"worker {self.pid}", is_server=False)
        if self._popen.poll() is not None:
            self.end(0)
            raise self.died("while starting")
        return None

    def watch(self, on_death: Callable[[], object]) -> None:
        """Have a thread call this as soon as the process has ended."""

        def wait() -> None:
            with contextlib.suppress(ChildProcessError):  # it has been reaped already
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            self.has_died = True
            on_death()

        start_daemon("hal-watcher", wait)

    def kill(self) -> None:
        if self._popen.returncode is None:
            _log.info("Killing worker %d", self.pid)
        self._popen.kill()

    def end(self, grace: float) -> None:
        """Give the process `grace` seconds to exit, then kill it. It is gone on return."""
        self._stop_listening()
        try:
            self._popen.wait(grace)
        except subprocess.TimeoutExpired:
            self._lingered = grace > 0
            self.kill()
            self._popen.wait()
        with _starting:
            _living.discard(self)
            self._tripwire.trip()
        self._logs.close()

    def disown(self) -> None:
        """In a forked child, whose child it is not."""
        self._popen.returncode = 0
        self._tripwire.close()
        self._logs.disown()

    def died(self, when: str, remedy: str = "See what it printed.") -> WorkerDiedError:
        code = self._popen.returncode
        if self._lingered:
            code, how = None, "hung up without exiting, so was killed,"
        elif signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
            code, how = None, "ended (how is not known while SIGCHLD is ignored)"
        elif code >= 0:
            how = f"exited with code {code}"
        elif -code in set(signal.Signals):
            how = f"was killed by {signal.Signals(-code).name}"
        else:
            how = f"was killed by signal {-code}"
        error = WorkerDiedError(f"Worker {self.pid} {how} {when}. {remedy}".rstrip())
        error.returncode = code
        return error

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self._hooks.hal_hang_up(listener)


def _start(surroundings: Surroundings, address: str, log: int) -> "subprocess.Popen[bytes]":
    flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()
    arguments = [describe_host(), address, str(os.getpid()), str(log), *surroundings.path]
    folder = surroundings.folder
    return subprocess.Popen(
        # -P: no file in the working directory may stand in for a module that we import.
        [sys.executable, *flags, "-P", "-c", _PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        env=surroundings.environment,
        cwd=folder if folder and folder != _working_folder() and os.path.isdir(folder) else None,
        pass_fds=[log],
        process_group=0,
    )


def _disown_all() -> None:
    _starting.release()
    while _living:
        _living.pop().disown()


_living: set[Process] = set()
#: A fork in the middle of a start would keep its pipes open, and the start would wait for them.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_disown_all
)

"""A worker's process, as its parent sees it."""

import errno
import logging
import os
import signal
import subprocess
import sys

from hal.errors import HalError, WorkerDiedError
from hal.ipc.references.carrier import ReferenceLink
from hal.plugin.discovery import describe_host, host_hooks

_log = logging.getLogger("hal")

# Imports make no garbage, so the collector waits for `main`.
# A fresh interpreter, since GPU drivers do not survive fork. Ctrl-C reaches the whole process
# group, and is for the parent to act on: hence a handler, which unlike SIG_IGN is not inherited.
_PROGRAM = """\
import gc, signal, sys
gc.disable()
signal.signal(signal.SIGINT, lambda *_: None)
_, host, address, parent, *sys.path[:] = sys.argv
del sys.argv[1:]
from hal.ipc.server.child import main
main(host, address, parent)
"""


class Surroundings:
    """As they were at `spawn`, so that a restart gets the same GPU, files and modules."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.folder = _working_folder()
        self.path = [entry for entry in sys.path if isinstance(entry, str)]


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


class Process:
    """The kernel kills it when the *thread* that made it ends, so that thread must outlive it."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._hooks = host_hooks()
        self._listener, address = self._hooks.hal_listen(None)
        self._lingered = False
        flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()
        arguments = [describe_host(), address, str(os.getpid()), *surroundings.path]
        try:
            self._popen = subprocess.Popen(
                # -P: no file in the working directory may stand in for a module that we import.
                [sys.executable, *flags, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                env=surroundings.environment,
                cwd=None if surroundings.folder == _working_folder() else surroundings.folder,
            )
        except OSError as error:
            self._stop_listening()
            remedy = " Close some files, or raise `ulimit -n`." * (error.errno == errno.EMFILE)
            raise HalError(
                f"Could not start a worker with {sys.executable}: {error}.{remedy}"
            ) from error
        self.pid = self._popen.pid
        _log.debug("Started worker %d", self.pid)

    def accept(self, timeout: float) -> ReferenceLink | None:
        """Return the link once the process has connected. Raises WorkerDiedError if it ended."""
        channel = self._hooks.hal_accept(self._listener, self.pid, timeout)
        if channel is not None:
            self._stop_listening()
            return ReferenceLink(self._hooks, channel, f"worker {self.pid}", is_server=False)
        if self._popen.poll() is not None:
            raise self.died("while starting")
        return None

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

    def disown(self) -> None:
        """In a forked child, whose child it is not."""
        self._popen.returncode = 0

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
        error = WorkerDiedError(f"Worker {self.pid} {how} {when}. {remedy}")
        error.returncode = code
        return error

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self._hooks.hal_hang_up(listener)

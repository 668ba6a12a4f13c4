"""Running Python in a process group of its own, under a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

#: After Ctrl-C, the time to clean up and to say how far it got.
GRACE_SECONDS = 10.0


class Outcome(NamedTuple):
    #: None if it ran out of time.
    status: int | None
    output: str
    seconds: float


def run(
    arguments: Sequence[str], folder: Path, environment: Mapping[str, str], seconds: float
) -> Outcome:
    """Nothing of its process group is left afterwards, however it ends."""
    start = time.monotonic()
    # Not a pipe, which a process that had left the group could keep open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A shell starts background jobs with it ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        is_over = False
        try:
            is_over = _ends(process.pid, seconds)
        finally:
            _stop(process, is_over)
        output.seek(0)
        text = output.read().decode(errors="replace")
    return Outcome(process.returncode if is_over else None, text, time.monotonic() - start)


def _stop(process: subprocess.Popen[bytes], is_over: bool) -> None:
    try:
        if not is_over:
            os.killpg(process.pid, signal.SIGINT)
            _ends(process.pid, GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in a driver
            process.wait(5)


def _ends(pid: int, seconds: float) -> bool:
    """It is not reaped, so that no other process group can get its number."""
    deadline = time.monotonic() + seconds
    while os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True

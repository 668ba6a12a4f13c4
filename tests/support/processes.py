"""Running and watching other processes."""

import contextlib
import functools
import gc
import mmap
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

TESTS = Path(__file__).parent.parent
_PRELUDE = "import os, signal, sys, time\nimport numpy as np\nimport hal\n"


def _command(code):
    return [sys.executable, "-P", "-c", _PRELUDE + textwrap.dedent(code)]


def _environment():
    path = filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def run_python(code, prefix=(), timeout=100):
    """Run code to its end, and return what it printed. It must succeed and not complain."""
    result = subprocess.run(
        [*prefix, *_command(code)],
        env=_environment(),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def background_python(code, prefix=()):
    """Run code as the leader of a process group, all of which is killed afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [*prefix, *_command(code)], env=_environment(), text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def fork(function):
    """Start `function` in a child, and return its id. It exits with 1 if that raises."""
    if pid := os.fork():
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@contextlib.contextmanager
def forked(function):
    """Run `function` in a forked child once the block ends, and require that it succeeds."""
    reader, writer = os.pipe()
    pid = fork(lambda: (os.read(reader, 1), function()))
    try:
        yield
    finally:
        os.write(writer, b"!")
        _, status = os.waitpid(pid, 0)
        os.close(reader)
        os.close(writer)
    assert status == 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def state_of(pid):
    """That of its main thread, as one letter."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def is_running(pid):
    try:
        return state_of(pid) not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def mapped_slots(pid="self"):
    """The size of each slot that a process has mapped, by its address and inode."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    rows = [line.replace("-", " ", 1).split() for line in lines if "memfd:plughal" in line]
    sizes = {(row[0], row[5]): int(row[1], 16) - int(row[0], 16) for row in rows}
    return {slot: size for slot, size in sizes.items() if size != _board_bytes()}


@functools.cache
def _board_bytes():
    """A worker's board is the same kind of memory, and no slot has its size."""
    from hal.ipc.wire.board import Board, Terms

    nbytes = Board.private(Terms()).nbytes
    return nbytes + -nbytes % mmap.PAGESIZE


def slot_sizes(pid="self", besides=()):
    """Other tests' workers may shed their slots at any time, so leave those out with `besides`."""
    return [size for slot, size in mapped_slots(pid).items() if slot not in besides]


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field + ":"))


def holdings(pid="self"):
    """A process's descriptors, its mappings of shared memory, and its threads."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "mappings": sum("plughal" in line and ".so" not in line for line in lines),
        "threads": len(os.listdir(f"/proc/{pid}/task")),
    }


def wait_for_holdings(most, pid="self"):
    """Wait until a process holds no more than it did."""
    start = time.monotonic()
    while any(count > most[kind] for kind, count in holdings(pid).items()):
        assert time.monotonic() < start + 30, f"it held {most}, and holds {holdings(pid)}"
        time.sleep(0.002)
        if time.monotonic() > start + 0.05:  # it may be in an exception's reference cycle
            gc.collect()

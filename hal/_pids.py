"""Process ids, which mean a process only in their own PID namespace."""

import contextlib
import os


def namespace_of(process: str = "self") -> int:
    """0 if there is no telling."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{process}/ns/pid").st_ino
    return 0


def seen_from_here(pid: int, namespace: int) -> int | None:
    """Our id for the process that is `pid` in its own namespace, or None if we have none."""
    if namespace == namespace_of():
        return pid
    with contextlib.suppress(OSError):
        # With more ids than one, this /proc is that of an outer namespace.
        if namespace and len(_ids_of("self")) == 1:
            for process in filter(str.isdecimal, os.listdir("/proc")):
                if namespace_of(process) == namespace and _ids_of(process)[-1:] == [str(pid)]:
                    return int(process)
    return None


def mention(pid: int | None) -> str:
    """What follows a server's name in a message."""
    return "" if pid is None else f" (process {pid})"


def _ids_of(process: str) -> list[str]:
    """In each namespace, from that of /proc to its own."""
    with contextlib.suppress(OSError), open(f"/proc/{process}/status", errors="replace") as status:
        return next((line.split()[1:] for line in status if line.startswith("NSpid:")), [])
    return []

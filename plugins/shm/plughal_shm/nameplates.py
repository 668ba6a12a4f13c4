"""Servers' names. Each is a file with an address and a process id, which lives as a bundle does."""

import contextlib
import mmap
import os
import re

import numpy as np

from hal.errors import AlreadyExistsError
from hal.plugin import BundleInfo
from plughal_shm import locks
from plughal_shm.draft import Draft
from plughal_shm.folder import (
    BUNDLE_SUFFIX,
    SERVER_SUFFIX,
    Folder,
    bundle_name,
    file_name,
    folder_path,
)
from plughal_shm.headroom import read_text
from plughal_shm.holds import no_fork

_MOST_BYTES = 100


class Nameplate:
    def __init__(self, name: str, address: str, replace: bool) -> None:
        with no_fork, Folder(folder_path()) as folder:
            self._draft = draft = Draft.new(folder, file_name(name, SERVER_SUFFIX), replace)
        try:
            draft.write(0, [np.frombuffer(f"{address} {os.getpid()}".encode(), np.uint8)])
            draft.commit(persist=False)
        except BaseException as error:
            draft.release()
            if isinstance(error, AlreadyExistsError):
                raise AlreadyExistsError(
                    f"A server named {name!r} is running already. Stop it, or pick another name."
                ) from None
            raise

    def close(self) -> None:
        self._draft.release()


def address_of(name: str) -> tuple[str, int] | None:
    with no_fork, Folder(folder_path()) as folder:
        if (opened := folder.open(file_name(name, SERVER_SUFFIX))) is None:
            return None
        with opened as descriptor:
            return _read(descriptor)


def describe_server(file: bytes, descriptor: int) -> BundleInfo | None:
    if (found := _read(descriptor)) is None:
        return None
    address, status = found[0], os.fstat(descriptor)
    process = _holder(found[1], status.st_ino)
    return BundleInfo(
        bundle_name(file.removesuffix(SERVER_SUFFIX) + BUNDLE_SUFFIX),
        0 if process is None else _resident_bytes(process),
        "server",
        created=status.st_mtime,
        in_use=_has_clients(address),
        pid=None if process is None else _pid_here(process),
    )


def _read(descriptor: int) -> tuple[str, int] | None:
    if not locks.has_publisher(descriptor):
        return None
    address, _, pid = os.read(descriptor, _MOST_BYTES).decode(errors="replace").partition(" ")
    return (address, int(pid)) if pid.isdecimal() else None


def _holder(pid: int, inode: int) -> str | None:
    """Find a server's folder in /proc. `pid` is what it calls itself, in its own PID namespace."""
    own, pin = str(pid), re.compile(rf" ---s \S+ \S+ {inode} ")
    if pin.search(maps := read_text(f"/proc/{own}/maps")):
        return own
    with contextlib.suppress(OSError):
        for process in filter(str.isdecimal, os.listdir("/proc")):
            if _ids(process)[-1:] == [own] and pin.search(read_text(f"/proc/{process}/maps")):
                return process
    # A process that has changed its user, as a daemon may, shows its mappings to nobody.
    is_hidden = not maps and _status(own, "Uid")[1:2] == [str(os.geteuid())]
    return own if is_hidden and _resident_bytes(own) else None


def _pid_here(process: str) -> int | None:
    if len(_ids("self")) <= 1:
        return int(process)
    # This /proc is that of an outer namespace, whose ids mean nothing here.
    with contextlib.suppress(OSError, IndexError):
        if os.path.samefile(f"/proc/{process}/ns/pid", "/proc/self/ns/pid"):
            return int(_ids(process)[-1])
    return None


def _ids(process: str) -> list[str]:
    """Its id in each PID namespace, from that of /proc to its own."""
    return _status(process, "NSpid")


def _status(process: str, field: str) -> list[str]:
    found = re.search(rf"^{field}:(.*)", read_text(f"/proc/{process}/status"), re.M)
    return found[1].split() if found else []


def _resident_bytes(process: str) -> int:
    pages = read_text(f"/proc/{process}/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def _has_clients(address: str) -> bool | None:
    """Ask the kernel, since a server that is busy or stuck would not answer."""
    # It lists the listener's address again for each connection that has been made to it.
    sockets = read_text("/proc/net/unix").count(f" @{address}\n")
    return sockets > 1 if sockets else None  # with none, it is in another network namespace

"""A second host backend: channels on Unix sockets, and a store of plain files in FILE_HOST_DIR.

A name is a file of facts, which its holder keeps locked. A bundle's bytes are in a file beside
that, which its readers keep locked. One lock on the folder orders all changes.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import mmap
import os
import select
import shutil
import socket
import struct
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from hal.errors import (
    AlreadyExistsError,
    ClosedError,
    CorruptDataError,
    NotFoundError,
    OutOfMemoryError,
)
from hal.plugin import Backend, BundleInfo, Descriptor, Export, hookimpl

_PIDFD_OPEN = 434  # some builds of Python lack os.pidfd_open
#: How often this process has called `hal_send`.
sends = 0
#: What a forked child must close.
_open = weakref.WeakSet()
#: The drafts that this process holds, whether or not the core keeps them.
_held = set()
_no_fork = threading.RLock()


class _Handle:
    def __init__(self, *parts):
        self.parts = list(parts)
        _open.add(self)

    def close(self):
        while self.parts:
            self.parts.pop().close()

    __del__ = close


def _close_inherited():
    for handle in list(_open):
        handle.close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_inherited
)


def _lock(path, how=fcntl.LOCK_SH):
    descriptor = Descriptor(os.open(path, os.O_RDONLY))
    fcntl.flock(descriptor, how)
    return descriptor


def _is_locked(path):
    try:
        _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


@contextlib.contextmanager
def _folder():
    folder = Path(os.environ["FILE_HOST_DIR"])
    with _no_fork, _lock(folder, fcntl.LOCK_EX):
        yield folder


@contextlib.contextmanager
def _entry(kind, name):
    with _folder() as folder:
        yield folder / f"{hashlib.sha256(name.encode()).hexdigest()}.{kind}"


def _facts(entry):
    return json.loads(entry.read_text()) if entry.exists() else {}


def _claim(entry, **facts):
    entry.unlink(missing_ok=True)
    entry.write_text(json.dumps(facts))
    return _lock(entry)


def _is_taken(entry):
    return _is_locked(entry) or _facts(entry).get("persists", False)


def _is_live(entry):
    return _is_taken(entry) or _is_locked(entry.with_suffix(".data"))


def _wait(endpoints, timeout):
    """List those that have something to read, or whose peer has died."""
    poller, owners = select.poll(), {}
    for endpoint in endpoints:
        for part in endpoint.parts[: endpoint.watched]:
            poller.register(part, select.POLLIN)
            owners[part.fileno()] = endpoint
    events = poller.poll(min(timeout * 1000, 2**31 - 1))
    return list(dict.fromkeys(owners[number] for number, _ in events))


class _Listener(_Handle):
    watched = 1

    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self.channels = weakref.WeakSet()
        super().__init__(self.socket)


class _Channel(_Handle):
    watched = 2

    def __init__(self, connection):
        super().__init__(connection)
        self.socket = connection
        connection.setblocking(False)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.user, _ = struct.unpack("iII", credentials)
        # The socket alone would stay open in a child of the peer.
        if (death := ctypes.CDLL(None).syscall(_PIDFD_OPEN, self.pid, 0)) >= 0:
            self.parts.append(Descriptor(death))


class _Base(Backend):
    api_version = 1

    @hookimpl
    def hal_devices(self):
        return []


class Channels(_Base):
    @hookimpl
    def hal_listen(self, name):
        listener, address = _Listener(), f"file-host-{os.urandom(12).hex()}"
        listener.socket.bind("\0" + address)
        listener.socket.listen()
        if name is not None:
            with _entry("server", name) as entry:
                if _is_taken(entry):
                    listener.close()
                    raise AlreadyExistsError(f"There is a server {name!r} already.")
                listener.parts.append(_claim(entry, name=name, address=address, pid=os.getpid()))
        return listener, address

    @hookimpl
    def hal_locate(self, name):
        with _entry("server", name) as entry:
            facts = _facts(entry)
            return (facts["address"], facts["pid"]) if _is_taken(entry) else None

    @hookimpl
    def hal_accept(self, listener, pid, timeout):
        if not _wait([listener], timeout):
            return None
        channel = _Channel(listener.socket.accept()[0])
        if channel.user != os.geteuid() or pid not in (None, channel.pid):
            return channel.close()
        listener.channels.add(channel)
        return channel

    @hookimpl
    def hal_ready(self, listener, timeout):
        return _wait([listener, *listener.channels], timeout)

    @hookimpl
    def hal_connect(self, address):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        if connection.connect_ex("\0" + address):
            connection.close()
            raise NotFoundError(f"Nobody listens at {address}.")
        return _Channel(connection)

    @hookimpl
    def hal_send(self, channel, data, descriptors):
        global sends
        sends += 1
        numbers = struct.pack(f"{len(descriptors)}i", *(each.fileno() for each in descriptors))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
        try:  # the first byte tells an empty message from the end
            channel.socket.sendmsg([b".", data], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise ClosedError(f"The peer has gone, or does not read: {error}") from None

    @hookimpl
    def hal_recv(self, channel, timeout):
        if channel.parts and not _wait([channel], timeout):
            return None
        room = socket.CMSG_SPACE(4 * 250)
        try:
            data, rights, _, _ = channel.socket.recvmsg(251, room, socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:  # which comes once, ahead of the peer's last messages
            return self.hal_recv(channel, timeout)
        except OSError:
            data = b""
        if not data:
            raise ClosedError("The peer has gone.")
        numbers = b"".join(each for _, _, each in rights)
        return data[1:], [Descriptor(number) for (number,) in struct.iter_unpack("i", numbers)]

    @hookimpl
    def hal_hang_up(self, endpoint):
        with contextlib.suppress(OSError):
            endpoint.socket.shutdown(socket.SHUT_RDWR)
        endpoint.close()


class _Draft(_Handle):
    def __init__(self, folder, name, replace):
        self.folder, self.name, self.replace = folder, name, replace
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        super().__init__(self.file)

    def check_name(self, entry):
        if _is_taken(entry) and not self.replace:
            raise AlreadyExistsError(f"There is a bundle {self.name!r} already.")


class _Reading(mmap.mmap):
    """It keeps a duplicate of the descriptor that it was made from, and so that one's lock."""


def _read(descriptor, access):
    reading = _Reading(descriptor.fileno(), 0, access=access)
    reading.descriptor = descriptor
    return np.ndarray(len(reading), np.uint8, reading)


class Store(_Base):
    @hookimpl
    def hal_create(self, name, nbytes, replace):
        with _entry("bundle", name) as entry:
            (draft := _Draft(entry.parent, name, replace)).check_name(entry)
        self.hal_extend(draft, nbytes)
        return draft

    @hookimpl
    def hal_extend(self, draft, nbytes):
        if nbytes > shutil.disk_usage(draft.folder).free:
            self.hal_collect()
        if nbytes > (free := shutil.disk_usage(draft.folder).free):
            raise OutOfMemoryError(f"A bundle needs {nbytes} bytes, but {free} are free.")
        draft.file.truncate(nbytes)

    @hookimpl
    def hal_map(self, draft, offset, nbytes):
        return np.ndarray(nbytes, np.uint8, mmap.mmap(draft.file.fileno(), offset + nbytes), offset)

    @hookimpl
    def hal_write(self, draft, offset, pieces):
        os.pwrite(draft.file.fileno(), b"".join(piece.tobytes() for piece in pieces), offset)

    @hookimpl
    def hal_commit(self, draft, persist):
        with _entry("bundle", draft.name) as entry:
            draft.check_name(entry)
            (data := entry.with_suffix(".data")).unlink(missing_ok=True)
            data.write_bytes(draft.file.read())  # a copy, which the draft's mappings cannot reach
            draft.close()
            draft.parts.append(_claim(entry, name=draft.name, persists=persist))
            _held.add(draft)

    @hookimpl
    def hal_release(self, draft):
        _held.discard(draft)
        draft.close()

    @hookimpl
    def hal_attach(self, name, private):
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        with _entry("bundle", name) as entry:
            return _read(_lock(entry.with_suffix(".data")), access) if _is_live(entry) else None

    @hookimpl
    def hal_refer(self, array):
        return Export(b"file", Descriptor(os.dup(array.base.descriptor.fileno())))

    @hookimpl
    def hal_follow(self, export):
        if export.token != b"file" or export.descriptor is None:
            raise CorruptDataError("The bundle that arrived is not a file of this store.")
        return _read(Descriptor(os.dup(export.descriptor.fileno())), mmap.ACCESS_READ)

    @hookimpl
    def hal_unlink(self, name):
        with _entry("bundle", name) as entry:
            was_live = _is_live(entry)
            entry.unlink(missing_ok=True)
            entry.with_suffix(".data").unlink(missing_ok=True)
            return was_live

    @hookimpl
    def hal_list(self, most):
        with _folder() as folder:
            entries = [*folder.glob("*.bundle"), *folder.glob("*.server")][:most]
            return [_describe(entry) for entry in entries if _is_live(entry)]

    @hookimpl
    def hal_collect(self):
        freed = 0
        with _folder() as folder:
            for entry in [each for each in folder.glob("*.bundle") if not _is_live(each)]:
                freed += (data := entry.with_suffix(".data")).stat().st_size
                entry.unlink()
                data.unlink()
        return freed


def _describe(entry):
    facts, created = _facts(entry), entry.stat().st_mtime
    if entry.suffix == ".server":
        return BundleInfo(facts["name"], 0, "server", created, pid=facts["pid"])
    nbytes = entry.with_suffix(".data").stat().st_size
    return BundleInfo(facts["name"], nbytes, "bundle", created, persists=facts["persists"])


class FileHost(Channels, Store):
    pass

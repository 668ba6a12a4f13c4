"""IPC handles. Each names a memfd of its exporter, which an importer opens through /proc."""

import ctypes
import fcntl
import mmap
import os
import struct
import threading
import time

import numpy as np

from support.cuda_sim.machine import INVALID_VALUE, StatusError

_HANDLE = struct.Struct("<8sQQQ32x")
_DEVICE_UNINITIALIZED, _INVALID_HANDLE = 201, 400


class SharedFile:
    def __init__(self, number):
        self._file = open(number, "r+b", buffering=0)  # noqa: SIM115
        self.data = np.frombuffer(mmap.mmap(number, 0), np.uint8)

    @classmethod
    def holding(cls, data):
        number = ctypes.CDLL(None).memfd_create(b"simulated-gpu", 1)
        os.ftruncate(number, data.nbytes)
        shared = cls(number)
        shared.data[...] = data
        return shared

    @classmethod
    def opened(cls, machine, tag, handle):
        machine.require(len(handle) == _HANDLE.size, "CuPy reads 64 bytes from a handle")
        found, pid, number, inode = _HANDLE.unpack(handle)
        machine.require(found == tag, "the handle is damaged, and a driver trusts it")
        if pid == os.getpid():
            raise StatusError(_DEVICE_UNINITIALIZED)
        path = f"/proc/{pid}/fd/{number}"
        try:
            if os.stat(path).st_ino != inode:
                raise StatusError(_INVALID_HANDLE)
            shared = cls(os.open(path, os.O_RDWR | os.O_CLOEXEC))
        except OSError:
            raise StatusError(INVALID_VALUE) from None
        fcntl.flock(shared._file, fcntl.LOCK_SH)
        return shared

    def handle(self, tag):
        number = self._file.fileno()
        return _HANDLE.pack(tag, os.getpid(), number, os.fstat(number).st_ino)

    def close(self):
        """Say whether no other process had it open."""
        with self._file:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def __del__(self):
        self._file.close()


class SharedEvent:
    """Counts of records: those made, those that an importer waits for, and those completed."""

    def __init__(self, file):
        self.file = file
        self.counts = file.data.view(np.int64)

    def is_reached(self, count):
        self.counts[1] = max(self.counts[1], count)
        return self.counts[2] >= count

    def record(self, machine, stream, work):
        """In the exporter. Its streams are lazy, so a thread runs them when an importer asks."""
        self.counts[0] = count = self.counts[0] + 1
        work.action = lambda: self.counts.__setitem__(2, max(count, self.counts[2]))
        target = {stream: stream.queued}

        def serve():
            while self.counts[2] < count and stream.gpu not in machine.poisoned:
                if self.counts[1] >= count:
                    with machine.lock:
                        machine.advance(target)
                time.sleep(0.001)

        threading.Thread(target=serve, daemon=True).start()

"""Making system calls fail, as a sandbox does, in this process and all that it starts."""

import ctypes
import errno
import os
import platform
import struct
import sys

#: On x86-64 and on 64-bit ARM. Where the first has two calls for one job, it has both numbers.
_NUMBERS = {
    "pidfd_open": ([434], [434]),
    "inotify_init1": ([294], [26]),
    "openat": ([257], [56]),
    "memfd_create": ([319], [279]),
    "fallocate": ([285], [47]),
    "ftruncate": ([77], [46]),
    "linkat": ([265], [37]),
    "renameat": ([264, 316], [38, 276]),
    "utimensat": ([280], [88]),
    "fchmod": ([91], [52]),
    "fstatfs": ([138], [44]),
    "pwritev": ([296, 328], [70, 287]),
    "getdents64": ([217], [61]),
    "socket": ([41], [198]),
    "bind": ([49], [200]),
    "listen": ([50], [201]),
    "accept4": ([288], [242]),
    "connect": ([42], [203]),
    "sendmsg": ([46], [211]),
    "recvmsg": ([47], [212]),
    "getsockopt": ([55], [209]),
    "shutdown": ([48], [210]),
    "sched_getaffinity": ([204], [123]),
}
MACHINES = "x86_64", "aarch64"
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_THIRD_ARGUMENT, _TMPFILE_BIT = 32, 0o20000000
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _FILTER = 38, 22, 2


def block(call, code=errno.ENOSYS):
    """For an `openat` that has that flag, name O_TMPFILE."""
    numbers = _NUMBERS["openat" if call == "O_TMPFILE" else call]
    for number in numbers[MACHINES.index(platform.machine())]:
        steps = [(_RETURN, 0, 0, _FAIL | code)]
        if call == "O_TMPFILE":
            steps = [(_LOAD, 0, 0, _THIRD_ARGUMENT), (_IF_ANY_BIT, 0, 1, _TMPFILE_BIT), *steps]
        steps = [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, len(steps), number), *steps]
        _install([*steps, (_RETURN, 0, 0, _ALLOW)])


def _install(steps):
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(
        _PR_SET_SECCOMP, _FILTER, ctypes.addressof(program), 0, 0
    ):
        raise OSError(ctypes.get_errno(), "seccomp is not to be had")


def as_gvisor():
    block("O_TMPFILE", errno.EOPNOTSUPP)
    block("pidfd_open")


if __name__ == "__main__":  # it runs a command so
    as_gvisor()
    os.execvp(sys.argv[1], sys.argv[1:])

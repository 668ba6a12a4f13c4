"""Saying which system call a sandbox has blocked."""

import errno
import re

#: Python's names, where the kernel's differ.
_CALLS = {
    "open": "openat",
    "FileIO": "openat",
    "link": "linkat",
    "unlink": "unlinkat",
    "rename": "renameat",
    "makedirs": "mkdir",
    "utime": "utimensat",
    "scandir": "getdents64",
    "stat": "newfstatat",
    "fstatvfs": "fstatfs",
    "posix_fallocate": "fallocate",
    "pwritev": "pwritev2",
    "pipe": "pipe2",
    "accept": "accept4",
    "dup": "fcntl",
    "setblocking": "ioctl",
    "set_blocking": "ioctl",
    "urandom": "getrandom",
}


def blocked_call(error: OSError) -> str:
    """Return a sentence that names the system call, if a sandbox may have caused this error.

    The sentence starts with a space, so that it can be added to a message. For any other error the
    result is empty. Python's errors do not name the call, so the name is read from the line that
    raised, unless the error has a `system_call` attribute.
    """
    if error.errno not in (errno.ENOSYS, errno.EPERM):
        return ""
    call = getattr(error, "system_call", None) or _called_by(error)
    subject = f"the system call {call}" if call else "a system call"
    return f" If this is a sandbox, it has blocked {subject}. Allow that in its seccomp profile."


def _called_by(error: OSError) -> str | None:
    import linecache  # which a worker's start does without
    import traceback

    for frame in traceback.extract_tb(error.__traceback__)[-1:]:
        line = linecache.getline(frame.filename, frame.lineno or 0)
        if found := re.match(r"([\w.]+)\(", line[frame.colno or 0 :]):
            *owners, name = found[1].split(".")
            name = (owners[-1] if name == "__init__" else name).lstrip("_")
            return _CALLS.get(name, name)
    return None

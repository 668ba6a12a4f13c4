"""Sending this process a signal at the Nth step of its protocol."""

import itertools
import os
import sys
import threading

#: Those whose effect another process can see. Between two of them, a death looks the same.
_SYSTEM_CALLS = {
    *("fchmod", "fcntl", "ftruncate", "link", "posix_fallocate", "pwritev", "rename", "unlink"),
    *("accept", "bind", "connect", "listen", "recvmsg", "sendmsg", "shutdown", "write"),
}


def signal_at(step, number, only_hooks=False):
    """A step is the start of a hook, or the end of such a system call, on any thread."""
    steps = itertools.count()

    def watch(frame, event, function):
        if event == "call":
            is_step = frame.f_code.co_name.startswith("hal_")
        else:
            is_step = event == "c_return" and not only_hooks and function.__name__ in _SYSTEM_CALLS
        if is_step and next(steps) == step:
            os.kill(os.getpid(), number)

    threading.setprofile(watch)
    sys.setprofile(watch)

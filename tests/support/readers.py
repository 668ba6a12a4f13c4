"""Showing that a process reads a bundle in place."""

import os
import re
from pathlib import Path


def _mapping_at(address):
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(part, 16) for part in entry.split(maxsplit=1)[0].split("-"))
        if start <= address < end:
            return entry
    raise LookupError(f"nothing is mapped at {address:#x}")


def file_at(address):
    """The path of the file that is mapped there, or "" for the process's own memory."""
    return "".join(_mapping_at(address).splitlines()[0].split(maxsplit=5)[5:])


def copied_bytes_at(address):
    """How much of that mapping the process has a copy of, through having written to it."""
    return int(re.search(r"Anonymous: +(\d+)", _mapping_at(address))[1]) * 1024


def read(bundle):
    """For a pool's worker, which also closes the handle that it was given."""
    with bundle:
        array = bundle.attach()["w"]
    return os.getpid(), int(array.sum()), file_at(array.ctypes.data)

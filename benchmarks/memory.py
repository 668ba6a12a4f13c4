"""Measuring a process's memory."""

from pathlib import Path

import hal


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field + ":"))


class Reader:
    """Run in a fresh process, which has no freed memory for an attach to hide in."""

    def private_bytes(self, name: str) -> int:
        before = status_bytes("RssAnon")
        tree = hal.attach(name)
        for array in tree.values():
            array.max()
        return status_bytes("RssAnon") - before

"""How much more memory this process can take.

Past a cgroup's limit, or the machine's, the kernel kills a process instead of failing its call. So
requests are checked first. The kernel counts a page only once it is touched, so the pages that this
process has been given and has yet to touch are counted here.
"""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from hal.errors import OutOfMemoryError

_PROC = "/proc"
_CGROUPS = "/sys/fs/cgroup"
#: Reading the limits takes longer than a small request, so it is done once in so many bytes.
_WORTH_CHECKING = 8 << 20
_unchecked = 0
#: Each such `Mapping`, and how much of it was untouched when that was last counted.
untouched = weakref.WeakKeyDictionary[Any, int]()
_CGROUP_REMEDY = "Raise the limit (in Docker, --memory), or free some memory."


def format_size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 10 << shift:
            return f"{nbytes / (1 << shift):.0f} {unit}"
    return f"{nbytes} bytes"


def check_headroom(subject: str, nbytes: int) -> None:
    global _unchecked
    _unchecked += nbytes
    if _unchecked < _WORTH_CHECKING:
        return
    promised = _untouched_bytes(is_exact=False)
    wanted = nbytes + _WORTH_CHECKING + promised
    free, owner, remedy = min(_limits(wanted), default=(sys.maxsize, "", ""))
    if wanted > free:
        promised = _untouched_bytes(is_exact=True)
    free -= promised
    if nbytes > free:
        besides = f", besides {format_size(promised)} of tensors not yet written" * bool(promised)
        raise OutOfMemoryError(
            f"{subject} needs {format_size(nbytes)}, "
            f"but {owner} has {format_size(max(free, 0))} free{besides}. {remedy}"
        )
    if nbytes + _WORTH_CHECKING <= free:  # any nearer, and the next request is checked too
        _unchecked = 0


def _untouched_bytes(is_exact: bool) -> int:
    """Counting takes a system call for each mapping. The last counts are an upper bound."""
    total = 0
    for reference in untouched.keyrefs():  # a copy, since other threads add to it
        if (mapping := reference()) is not None:
            if is_exact and untouched[mapping]:
                untouched[mapping] = mapping.count_untouched()
            total += untouched[mapping]
    return total


def _limits(nbytes: int) -> Iterator[tuple[int, str, str]]:
    machine = _table(f"{_PROC}/meminfo")
    if "MemAvailable:" in machine:
        free = (machine["MemAvailable:"] + machine.get("SwapFree:", 0)) * 1024
        yield free, "this machine", "Free some memory."
    for line in read_text(f"{_PROC}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit_file, usage_file, prefix = _CGROUPS, "max", "current", ""
        elif "memory" in controllers.split(","):
            root, prefix = f"{_CGROUPS}/memory", "total_"
            limit_file, usage_file = "limit_in_bytes", "usage_in_bytes"
        else:
            continue
        parts = [str(root), *filter(None, path.split("/"))]
        for group in ("/".join(parts[:end]) for end in range(len(parts), 0, -1)):
            limit = read_text(f"{group}/memory.{limit_file}").strip()
            usage = read_text(f"{group}/memory.{usage_file}").strip() if limit.isdigit() else ""
            if usage.isdigit() and (free := int(limit) - int(usage)) < nbytes:
                # The kernel drops cached files before it kills.
                stat = _table(f"{group}/memory.stat")
                free += sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield free, f"the memory limit of {group}", _CGROUP_REMEDY


def _table(path: str) -> dict[str, int]:
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def read_text(path: str) -> str:
    """Nothing, if it cannot be read."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""

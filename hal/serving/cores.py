"""How many cores this process may use, and how a pool's workers share them."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def usable_cores() -> int:
    return max(min([len(os.sched_getaffinity(0)), *_quotas()]), 1)


def thread_settings(workers: int) -> dict[str, str]:
    """None if the user has set any, since each library prefers its own to OpenMP's."""
    if any(name in os.environ for name in _THREAD_SETTINGS):
        return {}
    return dict.fromkeys(_THREAD_SETTINGS, str(max(usable_cores() // workers, 1)))


def _quotas() -> list[int]:
    """Those of this process's cgroup and of each above it, in whole cores."""
    found = []
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for group in (own := Path(path.lstrip("/"))), *own.parents:
                folder = _CGROUPS / controllers / group
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    texts = [(folder / file).read_text() for file in files]
                    quota, period = map(int, " ".join(texts).split())
                    found += [math.ceil(quota / period)] * (quota > 0)
    return found

"""A service's statistics, as they are read from its board."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal.ipc.wire import dials
from hal.ipc.wire.board import Board, clocks_of
from hal.ipc.wire.gauge import Gauge

_OTHER = "<other>"
#: By a method's name: its row, but for the name, summed over the replicas.
Rows = dict[str, np.ndarray[Any, np.dtype[np.float64]]]


@dataclass(frozen=True)
class Latency:
    """How long one method's calls ran, in seconds. A percentile is right to within a fifth."""

    calls: int
    errors: int
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class ReplicaStats:
    """One serving process, and those that it replaced. The counts are as in `Stats`."""

    #: The process's id, or None if it is in a PID namespace that cannot be seen from here.
    pid: int | None
    #: False from its death until its successor can take calls.
    ready: bool
    calls: int
    errors: int
    queued: int
    running: int
    running_for: float
    running_method: str | None
    restarts: int


@dataclass(frozen=True)
class Stats:
    """What a worker or a server has done since it started, for all of its clients."""

    #: How many calls have ended. `errors` counts those among them that raised, or that were cut
    #: short by a death or by the cancelling of a coroutine.
    calls: int
    errors: int
    #: The calls that have not begun.
    queued: int
    #: The calls that have begun and not ended, open streams included.
    running: int
    #: The seconds for which the oldest running call, or a stream's current item, has run, or 0.
    running_for: float
    #: That call's method.
    running_method: str | None
    restarts: int
    #: By method. "<get>" counts the uses of `get`, and "<other>" the calls that found no method.
    latencies: dict[str, Latency]
    replicas: tuple[ReplicaStats, ...]


def stats_of(board: Board) -> Stats:
    replicas = tuple(_replica_of(board, gauge) for gauge in board.gauges)
    oldest = max(replicas, key=lambda replica: replica.running_for)
    counts = "calls", "errors", "queued", "running", "restarts"
    return Stats(
        running_for=oldest.running_for,
        running_method=oldest.running_method,
        latencies={name: latency_of(row) for name, row in rows_of(board).items()},
        replicas=replicas,
        **{count: sum(getattr(replica, count) for replica in replicas) for count in counts},
    )


def rows_of(board: Board) -> Rows:
    found: Rows = {}
    for gauge in board.gauges:
        for index, row in enumerate(_table_of(gauge)):
            if row[dials.CALLS]:
                name = _name_of(gauge, index)
                found[name] = _merged(found[name], row) if name in found else row
    return dict(sorted(found.items()))


def latency_of(row: Any) -> Latency:
    buckets, least, most = row[dials.BUCKETS :], row[dials.LEAST], row[dials.MOST]
    ends = np.cumsum(buckets)

    def percentile(share: float) -> float:
        if not (rank := share * ends[-1]):
            return 0.0
        bucket = int(np.searchsorted(ends, rank))
        place = bucket + 1 - (ends[bucket] - rank) / buckets[bucket]
        seconds = 2 ** ((place - dials.BUCKET_OF_A_SECOND) / dials.BUCKETS_PER_DOUBLING)
        return float(min(max(seconds, least), most))

    counts = int(row[dials.CALLS]), int(row[dials.ERRORS])
    return Latency(*counts, percentile(0.5), percentile(0.9), percentile(0.99), float(most))


def since(row: Any, earlier: Any) -> Any:
    """The row of the calls between two readings. Its extremes are those of all calls."""
    recent = np.maximum(row - earlier, 0)
    recent[[dials.LEAST, dials.MOST]] = row[[dials.LEAST, dials.MOST]]
    return recent


def _merged(row: Any, other: Any) -> Any:
    merged = row + other
    merged[dials.LEAST] = min(filter(None, (row[dials.LEAST], other[dials.LEAST])), default=0)
    merged[dials.MOST] = max(row[dials.MOST], other[dials.MOST])
    return merged


def _replica_of(board: Board, gauge: Gauge) -> ReplicaStats:
    table, oldest = _table_of(gauge), min(clocks_of(gauge), default=None)
    running = gauge.get(dials.RUNNING)
    return ReplicaStats(
        pid=board.pid_here(gauge.get(dials.PID)),
        ready=bool(gauge.get(dials.IS_READY)),
        calls=int(table[:, dials.CALLS].sum()),
        errors=int(table[:, dials.ERRORS].sum()),
        queued=int(max(gauge.claimed() - running, 0)),
        running=int(running + gauge.get(dials.STREAMS)),
        running_for=0.0 if oldest is None else max(time.monotonic() - oldest.since, 0.0),
        running_method=None if oldest is None else _name_of(gauge, oldest.row),
        restarts=int(gauge.get(dials.RESTARTS)),
    )


def _table_of(gauge: Gauge) -> Any:
    used = min(max(int(gauge.get(dials.ROWS_USED)), 1), dials.ROW_COUNT)
    words = gauge.words.view.view(np.float64)[gauge.base + dials.ROWS :]
    table = words[: used * dials.ROW_WORDS].reshape(used, -1).copy()
    table[:, : dials.NAME_WORDS] = 0  # text is no number
    return table


def _name_of(gauge: Gauge, row: int) -> str:
    text = gauge.text(dials.ROWS + row * dials.ROW_WORDS, dials.NAME_WORDS)
    return text.decode(errors="replace") or _OTHER

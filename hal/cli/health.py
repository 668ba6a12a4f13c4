"""Servers' statistics, for `hal ls`, `show` and `top`. They are read with no connection."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from time import monotonic, sleep
from typing import Any, NamedTuple

import click

from hal.cli.output import format_duration, json_option, print_json, print_table, say
from hal.errors import NotFoundError
from hal.ipc.client.stats import (
    Latency,
    ReplicaStats,
    Rows,
    Stats,
    latency_of,
    rows_of,
    since,
    stats_of,
)
from hal.ipc.wire.board import Board, key_of
from hal.ipc.wire.signposts import list_names
from hal.plugin import BundleInfo
from hal.plugin.discovery import host_hooks

_COUNTS = "calls", "errors", "queued", "running", "longest", "restarts"
_TIMES = "p50", "p90", "p99"


class Reading(NamedTuple):
    #: Tells one run of a server from the next.
    key: str
    time: float
    stats: Stats
    rows: Rows
    #: Known only for a server with replicas.
    in_use: bool | None


def read_all(infos: Iterable[BundleInfo]) -> dict[str, Reading]:
    """By name. A server whose board cannot be seen is left out."""
    names = [info.name for info in infos if info.kind == "server"]
    return {name: reading for name in names if (reading := _read(name)) is not None}


def _read(name: str) -> Reading | None:
    found = host_hooks().hal_locate(name)
    if found is None or (board := Board.open(key := key_of(*found))) is None:
        return None
    try:
        board.sweep()
        in_use = board.count_clients() > 0 if board.terms.replicas else None
        return Reading(key, monotonic(), stats_of(board), rows_of(board), in_use)
    finally:
        board.leave()


def print_servers(readings: dict[str, Reading]) -> None:
    def row(name: str, reading: Reading) -> tuple[str, ...]:
        replicas = reading.stats.replicas
        ready = f"{sum(each.ready for each in replicas)}/{len(replicas)}"
        return name, ready, *_counts(reading.stats)

    print_table(("server", "ready", *_COUNTS), itertools.starmap(row, readings.items()))


def print_details(stats: Stats) -> None:
    say("")
    print_table(
        ("process", "ready", *_COUNTS),
        [
            (str(each.pid or "unknown"), "yes" if each.ready else "no", *_counts(each))
            for each in stats.replicas
        ],
    )
    if stats.latencies:
        say("")
        rows = [
            (name, f"{each.calls:,}", f"{each.errors:,}", *_times(each), format_duration(each.max))
            for name, each in stats.latencies.items()
        ]
        print_table(("method", "calls", "errors", *_TIMES, "max"), rows)


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option(
    "--interval",
    type=click.FloatRange(min=0, max=86400, min_open=True),
    default=1.0,
    metavar="SECONDS",
    help="The time between readings. It is 1 by default.",
)
@click.option("--count", type=click.IntRange(min=1), metavar="N", help="End after N readings.")
@json_option
def top(names: tuple[str, ...], interval: float, count: int | None, as_json: bool) -> None:
    """Follow servers' load, and the latencies of their latest calls, until Ctrl-C."""
    if missing := set(names) - {info.name for info in list_names() if info.kind == "server"}:
        raise NotFoundError(f"There is no server {min(missing)!r}. `hal ls` lists what there is.")
    for earlier, readings in itertools.islice(itertools.pairwise(_follow(names, interval)), count):
        recent = {name: _recent(each, earlier.get(name)) for name, each in readings.items()}
        if as_json:
            print_json([_as_document(name, each, recent[name]) for name, each in readings.items()])
        else:
            _draw(readings, recent)


def _follow(names: tuple[str, ...], interval: float) -> Iterator[dict[str, Reading]]:
    while True:
        infos = [info for info in list_names() if not names or info.name in names]
        yield read_all(sorted(infos, key=lambda info: info.name))
        sleep(interval)


def _recent(reading: Reading, earlier: Reading | None) -> dict[str, tuple[float, Latency]]:
    """By method: its calls a second since the earlier reading, and their latencies."""
    if earlier is None or earlier.key != reading.key:
        return {}
    latencies = {
        name: latency_of(since(row, earlier.rows.get(name, 0)))
        for name, row in reading.rows.items()
    }
    seconds = reading.time - earlier.time
    return {name: (each.calls / seconds, each) for name, each in latencies.items() if each.calls}


def _as_document(name: str, reading: Reading, recent: dict[str, tuple[float, Latency]]) -> Any:
    methods = {
        method: {"rate": rate, **{key: getattr(each, key) for key in ("calls", "errors", *_TIMES)}}
        for method, (rate, each) in recent.items()
    }
    return {"name": name, "stats": asdict(reading.stats), "recent": methods}


def _draw(
    readings: dict[str, Reading], recent: dict[str, dict[str, tuple[float, Latency]]]
) -> None:
    click.clear()  # which leaves a pipe alone
    if readings:
        print_servers(readings)
    else:
        say("There are no servers.")
    rows = [
        (
            name,
            method,
            f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}",
            f"{each.errors:,}",
            *_times(each),
        )
        for name, methods in recent.items()
        for method, (rate, each) in methods.items()
    ]
    if rows:
        say("")
        print_table(("server", "method", "calls/s", "errors", *_TIMES), rows)
    if not sys.stdout.isatty():
        say("")


def _counts(stats: Stats | ReplicaStats) -> tuple[str, ...]:
    method = stats.running_method
    longest = "" if method is None else f"{method}, {format_duration(stats.running_for)}"
    counts = (f"{count:,}" for count in (stats.calls, stats.errors, stats.queued, stats.running))
    return *counts, longest, f"{stats.restarts:,}"


def _times(latency: Latency) -> tuple[str, ...]:
    return tuple(format_duration(getattr(latency, name)) for name in _TIMES)

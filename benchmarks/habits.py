"""Calls as programs make them: pipelined, on busy cores, and from cold."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import hal
from benchmarks.echoes import PIPE, Echo, Mirror, pipes
from benchmarks.timing import Contender, check_equal, expect_faster, expect_within, race, report
from plughal_shm import lanes

_NEVER = "never polling"
_PAYLOAD = np.random.default_rng(0).random(1024, np.float32)


def pipelining(rounds: int) -> None:
    count, depth = 1000, 8
    with hal.spawn(Mirror) as worker:

        def blocking() -> list[Any]:
            return [worker.call("echo", _PAYLOAD) for _ in range(count)]

        def all_at_once() -> list[Any]:
            futures = [worker.submit("echo", _PAYLOAD) for _ in range(count)]
            return [future.result() for future in futures]

        def a_few_ahead() -> list[Any]:
            futures = collections.deque(worker.submit("echo", _PAYLOAD) for _ in range(depth))
            results = []
            for _ in range(count - depth):
                results.append(futures.popleft().result())
                futures.append(worker.submit("echo", _PAYLOAD))
            return results + [future.result() for future in futures]

        def check(results: list[Any]) -> None:
            check_equal(results, np.broadcast_to(_PAYLOAD, (count, _PAYLOAD.size)))

        all_ahead = f"plughal, {count:,} ahead"
        ways = {"plughal": a_few_ahead, all_ahead: all_at_once, "blocking": blocking}
        times = race([Contender(name, run, check) for name, run in ways.items()], rounds, 3)
    report(f"{count:,} echoes of 4 KiB, submitted {depth} ahead", times)
    expect_faster(times, 1, "blocking")
    expect_faster(times, 1, "blocking", ours=all_ahead)


def _no_polling() -> Any:
    return mock.patch.object(lanes, "SPIN_SECONDS", 0.0)


class _SleepingMirror(Mirror):
    def __init__(self) -> None:
        _no_polling().start()


class _SleepingContender(Contender):
    def turn(self, repeats: int) -> float:
        with _no_polling():
            return super().turn(repeats)


def one_core(rounds: int) -> None:
    with _pinned({min(os.sched_getaffinity(0))}):
        expect_faster(_crowded("both sides on one core", rounds), 3, PIPE)


def busy_cores(rounds: int) -> None:
    count = 2 * len(os.sched_getaffinity(0))
    with _busy_processes(count):
        expect_faster(_crowded(f"{count} busy processes besides", rounds), 1, _NEVER)


def _crowded(title: str, rounds: int) -> dict[str, list[float]]:
    with hal.spawn(Mirror) as poller, hal.spawn(_SleepingMirror) as sleeper, pipes() as peers:
        ways = {"plughal": poller.proxy.echo, _NEVER: sleeper.proxy.echo, **peers}
        delays: dict[str, list[float]] = {name: [] for name in ways}
        contenders = []
        for name, echo in ways.items():
            kind = _SleepingContender if name == _NEVER else Contender
            contenders.append(kind(name, _timed(echo, delays[name]), _check))
        times = race(contenders, rounds, 1000)
    report(f"Echo 4 KiB, with {title}", times)
    for name, seconds in delays.items():
        middle, tail = np.percentile(seconds, (50, 99)) * 1e6
        print(f"- {name}: {middle:.1f} µs at the median, and {tail:.0f} at the 99th percentile.")
    return times


def _check(result: Any) -> None:
    check_equal(result, _PAYLOAD)


def _timed(echo: Echo, delays: list[float]) -> Callable[[], Any]:
    def run() -> Any:
        start = time.perf_counter()
        result = echo(_PAYLOAD)
        delays.append(time.perf_counter() - start)
        return result

    return run


@contextlib.contextmanager
def _pinned(cores: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)  # which the workers inherit
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def starting(rounds: int) -> None:
    class Local(list[Any]):
        """It goes by value, as a class from a script or a notebook does."""

    def spawner(name: str, factory: Any) -> Contender:
        def run() -> hal.Worker:
            (worker := hal.spawn(factory)).call("append", _PAYLOAD)
            return worker

        def finish(worker: hal.Worker) -> None:
            _check(worker.call("pop"))
            worker.close()

        return Contender(name, run, finish)

    def importer(name: str, code: str) -> Contender:
        def run() -> Any:
            command = [sys.executable, "-uc", f"import numpy; {code}; print()"]
            (process := subprocess.Popen(command, stdout=subprocess.PIPE)).stdout.readline()
            return process

        def finish(process: Any) -> None:
            process.communicate()
            check_equal(process.returncode, 0)

        return Contender(name, run, finish)

    floor = "Python and NumPy"
    contenders = [
        spawner("plughal", list),
        spawner("plughal, a class from a script", Local),
        importer(floor, "pass"),
        importer("the same, and `import hal`", "import hal"),
        importer("the same, and a first `hal.bundles()`", "import hal; hal.bundles()"),
        importer("the same, and a first `hal.open()`", "import hal; hal.open('shm')"),
    ]
    times = race(contenders, rounds)
    report("From `spawn` to the first answer", times)
    expect_within(times, 1.3, floor)

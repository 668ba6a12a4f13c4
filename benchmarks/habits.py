"""Calls as programs make them: with changing shapes, pipelined, on busy cores, and from cold."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from plughal_shm.endpoints import Endpoint

import hal
from benchmarks.echoes import Mirror
from benchmarks.timing import Contender, check_equal, expect_faster, expect_within, race, report

_PAYLOAD = np.random.default_rng(0).random(1024, np.float32)


def changing_shapes(rounds: int) -> None:
    # Too many for any cache. They hold 4 KiB on average.
    data, repeats = np.arange(2048, dtype=np.float32), 500
    shapes = [
        (a, b, c)
        for a in range(1, 65)
        for b in range(1, 65)
        for c in range(-(-512 // (a * b)), min(1536 // (a * b), 64) + 1)
    ]
    np.random.default_rng(0).shuffle(shapes)
    for title, wrap in (
        ("one array", lambda array: array),
        ("a dict of three", lambda array: {"ids": array, "mask": array + 1, "types": array + 2}),
    ):
        changing = [wrap(data[: a * b * c].reshape(a, b, c)) for a, b, c in shapes]
        fixed = [wrap(data[:1024].reshape(8, 8, 16).copy()) for _ in shapes]
        with hal.spawn(Mirror) as one, hal.spawn(Mirror) as other:
            contenders = [_cycle("plughal", one, changing), _cycle("fixed shapes", other, fixed)]
            times = race(contenders, rounds, repeats)
        report(f"Echo {title}, with {len(shapes):,} shapes in turn", times)
        expect_within(times, 2, "fixed shapes")


def _cycle(name: str, worker: hal.Worker, payloads: list[Any]) -> Contender:
    queue, echo = collections.deque(payloads), worker.proxy.echo

    def run() -> Any:
        queue.rotate()
        return echo(queue[0])

    return Contender(name, run, lambda result: check_equal(result, queue[0]))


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

        ways = {"plughal": a_few_ahead, "all submitted first": all_at_once, "blocking": blocking}
        times = race([Contender(name, run, check) for name, run in ways.items()], rounds)
    report(f"{count:,} echoes of 4 KiB, submitted {depth} ahead", times)
    expect_faster(times, 1.5, "blocking")


class _Sleeper(Mirror):
    def __init__(self) -> None:
        Endpoint.spin = _never  # type: ignore[method-assign]


def _never(*arguments: object) -> None:
    return None


def crowded_cores(rounds: int) -> None:
    cores = os.sched_getaffinity(0)
    for title, crowding in (
        ("both sides on one core", _pinned({min(cores)})),
        (f"{2 * len(cores)} busy processes besides", _busy_processes(2 * len(cores))),
    ):
        with crowding, hal.spawn(Mirror) as spinner, hal.spawn(_Sleeper) as sleeper:
            sleeper._client._link._channel.spin = _never
            delays: dict[str, list[float]] = {"plughal": [], "no spinning": []}
            contenders = [
                Contender(name, _timed_echo(worker, delays[name]), _check)
                for name, worker in zip(delays, (spinner, sleeper))
            ]
            times = race(contenders, rounds, 2000)
        report(f"Echo 4 KiB, with {title}", times)
        for name, seconds in delays.items():
            middle, tail = np.percentile(seconds, (50, 99)) * 1e6
            print(
                f"- {name}: {middle:.0f} µs at the median, and {tail:.0f} at the 99th percentile."
            )
        expect_faster(times, 1, "no spinning")


def _check(result: Any) -> None:
    check_equal(result, _PAYLOAD)


def _timed_echo(worker: hal.Worker, delays: list[float]) -> Callable[[], Any]:
    def run() -> Any:
        start = time.perf_counter()
        result = worker.call("echo", _PAYLOAD)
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

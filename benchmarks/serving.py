"""Serving a model: replicas, streams, batches, and a replica's death under load."""

import asyncio
import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hal
from benchmarks.timing import (
    Contender,
    check_equal,
    expect_faster,
    expect_within,
    race,
    report,
    verdict,
)

_CONTEXT = multiprocessing.get_context("spawn")
_PAYLOAD = np.ones(1024, np.float32)
_CALLERS, _ITEMS = 32, 2000


class _Model:
    def echo(self, value: Any) -> Any:
        return value

    async def echo_later(self, value: Any) -> Any:
        return value

    def item(self) -> Any:
        return _PAYLOAD

    def items(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            yield _PAYLOAD

    async def items_later(self, count: int) -> Any:
        for _ in range(count):
            yield _PAYLOAD

    def singly(self, value: Any) -> Any:
        time.sleep(0.001)
        return value

    @hal.batched(max_size=_CALLERS)
    def together(self, values: list[Any]) -> list[Any]:
        time.sleep(0.001)
        return values


@contextlib.contextmanager
def _served(replicas: int | None) -> Iterator[hal.Connection]:
    name = f"benchmark-{os.getpid()}-{replicas}"
    target = _Model if replicas else _Model()
    server = _CONTEXT.Process(target=_serve, args=(target, name, replicas))
    server.start()
    try:
        with hal.connect(name, timeout=60) as client:
            yield client
    finally:
        server.terminate()
        server.join()


def _serve(target: Any, name: str, replicas: int | None) -> None:
    logging.getLogger("hal").setLevel(logging.ERROR)  # it warns of each death
    hal.serve(target, name, replicas=replicas)


def _checked(name: str, run: Callable[[], Any]) -> Contender:
    return Contender(name, run, lambda result: check_equal(result, _PAYLOAD))


def replica_calls(rounds: int) -> None:
    def echo(name: str, endpoint: Any, method: str = "echo") -> Contender:
        return _checked(name, lambda: endpoint.call(method, _PAYLOAD))

    with hal.spawn(_Model, replicas=2) as two, hal.spawn(_Model) as one:
        limited = hal.spawn(_Model, replicas=2, max_queued=10, call_timeout=60)
        with limited:
            contenders = [echo("plughal", two), echo("a plain call", one)]
            contenders.append(echo("with max_queued and call_timeout", limited))
            contenders.append(echo("an async method", one, "echo_later"))
            times = race(contenders, rounds, None)
    report("A 4 KiB echo through a worker's two replicas", times)
    expect_within(times, 1.3, "a plain call")
    with _served(2) as two, _served(None) as one:
        times = race([echo("plughal", two), echo("a plain call", one)], rounds, None)
    report("A 4 KiB echo through a server's two replicas", times)
    expect_within(times, 1.3, "a plain call")


def _last(items: Any) -> Any:
    count = 0
    for item in items:  # noqa: B007
        count += 1
    check_equal(count, _ITEMS)
    return item


async def _last_awaited(items: Any) -> Any:
    return _last([item async for item in items])


def _feed(pipe: Any) -> None:
    while count := pipe.recv():
        for _ in range(count):
            pipe.send(_PAYLOAD)


def streamed_items(rounds: int) -> None:
    near, far = _CONTEXT.Pipe()
    (feeder := _CONTEXT.Process(target=_feed, args=(far,), daemon=True)).start()

    def piped() -> Any:
        near.send(_ITEMS)
        return _last(near.recv() for _ in range(_ITEMS))

    def contenders(endpoint: Any) -> list[Contender]:
        call = endpoint.call
        return [
            _checked("plughal", lambda: _last(call("items", _ITEMS))),
            _checked("async for", lambda: asyncio.run(_last_awaited(call("items", _ITEMS)))),
            _checked("an async generator", lambda: _last(call("items_later", _ITEMS))),
            _checked("blocking calls", lambda: _last(call("item") for _ in range(_ITEMS))),
            _checked("a Pipe", piped),
        ]

    with hal.spawn(_Model) as worker, _served(None) as client:
        for label, endpoint in ("worker", worker), ("server", client):
            times = race(contenders(endpoint), rounds, 4)
            times = {name: [each / _ITEMS for each in turns] for name, turns in times.items()}
            report(f"A streamed item of 4 KiB, from a {label}", times)
            expect_faster(times, 2, "blocking calls")
    near.send(0)
    feeder.join()


def batches(rounds: int) -> None:
    def by_threads(endpoint: Any, method: str, calls: int) -> Callable[[], Any]:
        def call_on(_: int) -> Any:
            return [endpoint.call(method, _PAYLOAD) for _ in range(calls)][-1]

        return lambda: list(pool.map(call_on, range(_CALLERS)))[-1]

    def by_tasks(endpoint: Any, method: str, calls: int) -> Callable[[], Any]:
        async def call_on() -> Any:
            return [await endpoint.submit(method, _PAYLOAD) for _ in range(calls)][-1]

        async def main() -> Any:
            return (await asyncio.gather(*(call_on() for _ in range(_CALLERS))))[-1]

        return lambda: asyncio.run(main())

    calls = {"plughal": ("together", 60), "unbatched": ("singly", 3)}
    pool = concurrent.futures.ThreadPoolExecutor(_CALLERS)
    with hal.spawn(_Model) as worker, _served(None) as client, pool:
        for label, endpoint in ("worker", worker), ("server", client):
            for callers, by in ("threads", by_threads), ("tasks", by_tasks):
                times = race([_checked(name, by(endpoint, *calls[name])) for name in calls], rounds)
                times = {n: [t / calls[n][1] / _CALLERS for t in each] for n, each in times.items()}
                report(f"A 1 ms method on a {label}, called by {_CALLERS} {callers}", times)
                expect_faster(times, 20, "unbatched")


def replica_death(rounds: int) -> None:
    """Four threads call a 1 ms method, and one of two replicas is killed in each round."""

    def call_until(stop: float) -> tuple[list[float], list[hal.WorkerDiedError]]:
        seconds, errors = [], []
        while (start := time.monotonic()) < stop:
            try:
                check_equal(client.call("singly", 1), 1)
                seconds.append(time.monotonic() - start)
            except hal.WorkerDiedError as error:
                errors.append(error)
        return seconds, errors

    def spell(kills: bool) -> tuple[list[float], list[hal.WorkerDiedError]]:
        loops = [pool.submit(call_until, time.monotonic() + 1.5) for _ in range(4)]
        if kills:
            time.sleep(0.1)
            os.kill(client.pids[0], signal.SIGKILL)
        seconds, errors = (sum(each, []) for each in zip(*(loop.result() for loop in loops)))  # noqa: RUF017
        while not all(replica.ready for replica in client.stats().replicas):
            time.sleep(0.01)
        return seconds, errors

    with _served(2) as client, concurrent.futures.ThreadPoolExecutor(4) as pool:
        spells = [(spell(False), spell(True)) for _ in range(rounds)]
    print("\n### A 1 ms method on a server's two replicas, called by 4 threads for 1.5 s\n")
    print("| | median | 99th percentile | slowest |\n| --- | --: | --: | --: |")
    for label, each in zip(("no death", "one replica is killed"), zip(*spells)):
        figures = zip(*(np.percentile(seconds, [50, 99, 100]) * 1e3 for seconds, _ in each))
        print(f"| {label} |", *(f"{statistics.median(ms):.2f} ms |" for ms in figures))
    failures = [errors for _, (_, errors) in spells]
    is_met = all(len(errors) <= 1 and all(e.started for e in errors) for errors in failures)
    found = f"{sum(map(len, failures))} calls failed in {rounds} kills"
    print()
    verdict(is_met, found, "only the running one")

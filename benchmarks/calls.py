"""Calls to another process: echoes of several sizes, and what a worker costs when idle."""

import contextlib
import os
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import hal
from benchmarks import echoes, iceoryx
from benchmarks.timing import Contender, check_equal, expect_faster, race, report, verdict

_ICEORYX, _PIPE = "iceoryx2", "multiprocessing.Pipe"
_WAYS = {
    "plughal": echoes.plughal,
    "floor: fixed blocks, a pipe and a spin": echoes.floor,
    f"{_ICEORYX} with events, fixed layout": iceoryx.fixed,
    f"{_ICEORYX} with events, layout in each message": iceoryx.described,
    _PIPE: echoes.pipe,
}
_IDLE_SECONDS = 10


def echo(rounds: int) -> None:
    random = np.random.default_rng(0)

    def array(kib: int) -> np.ndarray:
        return random.random(kib * 256, np.float32)

    for title, make, repeats, targets in (
        ("one 4 KiB array", lambda: array(4), 500, {_ICEORYX: (2, 4), _PIPE: (3,)}),
        (
            "a dict of 20 arrays of 4 KiB",
            lambda: {f"x{i}": array(4) for i in range(20)},
            200,
            {_ICEORYX: (2, 3.5), _PIPE: (3,)},
        ),
        ("600 KiB", lambda: array(600), 100, {_ICEORYX: (1.4,)}),
        ("64 MiB", lambda: array(64 << 10), 4, {_ICEORYX: (2,)}),
    ):
        times = _race_echoes(make(), make(), rounds, repeats)
        report(f"Echo {title}", times)
        for peer, factors in targets.items():
            for factor in factors:
                expect_faster(times, factor, peer)


def echo_chart(rounds: int) -> None:
    from benchmarks.chart import draw

    random, medians = np.random.default_rng(0), {}
    for nbytes in (64 << 2 * step for step in range(11)):
        payloads = (random.random(nbytes // 4, np.float32) for _ in range(2))
        times = _race_echoes(*payloads, rounds, min(max((8 << 20) // nbytes, 1), 200))
        medians[nbytes] = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"\n### Echoes from 64 bytes to 64 MiB\n\nThe chart is {draw(medians)}.")


def _race_echoes(payload: Any, other: Any, rounds: int, repeats: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        contenders = [
            _contender(name, stack.enter_context(way(payload)), payload, other)
            for name, way in _WAYS.items()
        ]
        return race(contenders, rounds, repeats)


def _contender(name: str, call: echoes.Echo, payload: Any, other: Any) -> Contender:
    def finish(result: Any) -> None:
        check_equal(call(other), other)
        check_equal(result, payload)  # and it has outlived the next call

    return Contender(name, lambda: call(payload), finish)


def idle(rounds: int) -> None:
    with hal.spawn(echoes.Mirror) as worker:
        for _ in range(1000):
            worker.call("echo", 0)
        time.sleep(1)  # NumPy's BLAS threads spin for a moment after it is imported
        before = _cpu_seconds(worker.pid)
        time.sleep(_IDLE_SECONDS)
        used = _cpu_seconds(worker.pid) - before
    print("\n### An idle worker\n")
    verdict(used < 1e-3, f"{used * 1e3:.2f} ms of CPU in {_IDLE_SECONDS} s", "none measurable")


def death(rounds: int) -> None:
    delays = []
    with hal.spawn(echoes.Mirror, restart=True) as worker:
        for _ in range(rounds):
            worker.call("echo", 0)
            future = worker.submit("sleep")
            time.sleep(0.1)
            start = time.perf_counter()
            os.kill(worker.pid, signal.SIGKILL)
            error = future.exception()
            delays.append((time.perf_counter() - start) * 1e3)
            if not isinstance(error, hal.WorkerDiedError):
                raise AssertionError(f"the call ended in {error!r}")
    print("\n### From a kill to WorkerDiedError\n")
    found = f"{statistics.median(delays):.0f} ms, and {max(delays):.0f} ms at worst"
    verdict(max(delays) < 100, found, "within 100 ms")


def _cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

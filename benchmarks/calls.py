"""Calls to another process: echoes of several sizes, and what a worker costs when idle."""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hal
from benchmarks import echoes, floor, iceoryx, plain
from benchmarks.timing import Racer, expect_faster, race, report, verdict

_WAITS = {"iceoryx2 with events": False, "iceoryx2 polling": True}
_FIXED, _DESCRIBED = "fixed layout", "layout in each message"
_IDLE_SECONDS = 10
_RANDOM = np.random.default_rng(0)


def _array(nbytes: int) -> np.ndarray:
    return _RANDOM.random(nbytes // 4, np.float32)


def echo_4k(rounds: int) -> None:
    _echo("one 4 KiB array", lambda: _array(4 << 10), rounds, {_DESCRIBED: 10, _FIXED: 6})


def echo_dict(rounds: int) -> None:
    def make() -> dict[str, np.ndarray]:
        return {f"x{i}": _array(4 << 10) for i in range(20)}

    _echo("a dict of 20 arrays of 4 KiB", make, rounds, {_DESCRIBED: 4, _FIXED: 1.6})


def echo_600k(rounds: int) -> None:
    _echo("600 KiB", lambda: _array(600 << 10), rounds, {"": 1.8})


def echo_64m(rounds: int) -> None:
    _echo("64 MiB", lambda: _array(64 << 20), rounds, {"": 2})


def _echo(title: str, make: Callable[[], Any], rounds: int, targets: dict[str, float]) -> None:
    """`targets` is by iceoryx2's layout, where "" stands for the better of the two."""
    times = _race_echoes(make(), make(), rounds)
    report(f"Echo {title}", times)
    for wait in _WAITS:
        for layout, factor in targets.items():
            expect_faster(times, factor, f"{wait}, {layout}")
    expect_faster(times, 1, echoes.PIPE, ours=plain.NAME)
    if floor.NAME not in times:
        print(f"- The floor is left out: {floor.why_missing()}")


def echo_chart(rounds: int) -> None:
    from benchmarks.chart import draw

    medians = {}
    for nbytes in (64 << 2 * step for step in range(11)):
        times = _race_echoes(_array(nbytes), _array(nbytes), rounds)
        medians[nbytes] = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"\n### Echoes from 64 bytes to 64 MiB\n\nThe chart is {draw(medians)}.")


def _race_echoes(payload: Any, other: Any, rounds: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        contenders: list[Racer] = [
            echoes.contender("plughal", enter(echoes.plughal()), payload, other),
            enter(plain.contender(payload, other)),
        ]
        if floor.why_missing() is None:
            contenders.append(enter(floor.contender(payload, other)))
        peers = {
            f"{wait}, {layout}": enter(iceoryx.way(payload, layout == _FIXED, polls))
            for wait, polls in _WAITS.items()
            for layout in (_FIXED, _DESCRIBED)
        }
        contenders += [echoes.contender(*peer, payload, other) for peer in peers.items()]
        contenders += enter(echoes.pipe_contenders(payload))
        return race(contenders, rounds, None)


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

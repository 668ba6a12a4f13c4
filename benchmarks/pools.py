"""hal.Executor beside ProcessPoolExecutor and loky, each with two warm workers."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np

import hal
from benchmarks.timing import Contender, check_equal, check_same, expect_faster, race, report

_WORKERS = 2
_PEERS = "ProcessPoolExecutor", "loky"


class Request:
    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count


def same(value: Any) -> Any:
    return value


@functools.cache
def _picture() -> Any:
    return np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)


def frame(_: int) -> Any:
    return _picture()


def _race(
    title: str,
    work: Callable[[Executor], Any],
    check: Callable[[Any], None],
    target: float,
    rounds: int,
    tasks: int,
) -> None:
    import loky

    kinds = {"ProcessPoolExecutor": ProcessPoolExecutor, "loky": loky.ProcessPoolExecutor}
    with contextlib.ExitStack() as stack:
        contenders = []
        for name, kind in (kinds | {"plughal": hal.Executor}).items():
            pool = stack.enter_context(kind(_WORKERS))
            list(pool.map(same, range(100)))
            contenders.insert(0, Contender(name, functools.partial(work, pool), check))
        times = race(contenders, rounds, None)
    times = {name: [each / tasks for each in seconds] for name, seconds in times.items()}
    report(title, times)
    expect_faster(times, target, *_PEERS)


def pool_maps(rounds: int) -> None:
    numbers = list(range(2000))
    _race(
        "map of an empty function, for each task",
        lambda pool: list(pool.map(same, numbers)),
        lambda found: check_same(found, numbers),
        5,
        rounds,
        len(numbers),
    )
    _race(
        "map that returns 1080p frames, for each frame",
        lambda pool: deque(pool.map(frame, range(32)), 1)[0],
        lambda found: check_equal(found, _picture()),
        10,
        rounds,
        32,
    )


def pool_echoes(rounds: int) -> None:
    import pandas as pd

    columns = np.random.default_rng(0).random((8, 500_000))
    table = pd.DataFrame({f"column {index}": column for index, column in enumerate(columns)})
    _race(
        "echo of a 32 MB DataFrame",
        lambda pool: pool.submit(same, table).result(),
        lambda found: pd.testing.assert_frame_equal(found, table),
        10,
        rounds,
        1,
    )
    request = Request("resize", 3)
    _race(
        "echo of a small object",
        lambda pool: pool.submit(same, request).result(),
        lambda found: check_same(vars(found), vars(request)),
        3,
        rounds,
        1,
    )

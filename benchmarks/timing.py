"""Timing contenders in turns, so that a noisy machine slows them all alike."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

#: Long enough that waking a sleeping peer is a small part of a turn.
_TURN_SECONDS = 0.05


class Racer(Protocol):
    name: str

    def turn(self, repeats: int) -> float:
        """Run so many times, check the last result, and return the seconds a run."""


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    #: Given the last result of each turn, untimed: checks it and cleans up.
    finish: Callable[[Any], None]

    def turn(self, repeats: int) -> float:
        run = self.run
        gc.collect()
        start = time.perf_counter()
        for _ in range(repeats):
            result = run()
        seconds = time.perf_counter() - start
        self.finish(result)
        return seconds / repeats


def race(
    contenders: Sequence[Racer], rounds: int, repeats: int | None = 1
) -> dict[str, list[float]]:
    """Return each contender's seconds a run, round by round. A first round warms up, uncounted.

    If `repeats` is None, each contender gets as many as make all the turns about equally long.
    """
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    order, shuffle = list(contenders), random.Random(0).shuffle
    gc.collect()
    gc.freeze()  # or each turn would go over all that the peers have imported
    counts = {each.name: repeats or _repeats_in_a_turn(each) for each in contenders}
    for _ in range(rounds + 1):
        shuffle(order)
        for contender in order:
            times[contender.name].append(contender.turn(counts[contender.name]))
    gc.unfreeze()
    return {name: seconds[1:] for name, seconds in times.items()}


def _repeats_in_a_turn(contender: Racer) -> int:
    contender.turn(2)  # the first runs allocate, and import
    repeats = 1
    while (seconds := contender.turn(repeats)) * repeats < _TURN_SECONDS / 2:
        repeats *= 4
    return math.ceil(_TURN_SECONDS / seconds)


def report(title: str, times: Mapping[str, list[float]]) -> None:
    """Print a Markdown table. Ratios are taken within each round."""
    print(f"\n### {title}\n\n| | median | ÷ plughal | middle half |\n| --- | --: | --: | --: |")
    for name, seconds in times.items():
        low, middle, high = statistics.quantiles(_ratios(times, name), n=4)
        ratio = " | " if name == "plughal" else f"{middle:.2f} | {low:.2f} to {high:.2f}"
        print(f"| {name} | {_duration(statistics.median(seconds))} | {ratio} |")
    print()


def expect_faster(
    times: Mapping[str, list[float]], factor: float, *peers: str, ours: str = "plughal"
) -> None:
    """Print how `ours` did against the best of the contenders whose names start so."""
    names = [name for name in times if name.startswith(peers)]
    ratios = {name: statistics.median(_ratios(times, name, ours)) for name in names}
    best = min(ratios, key=ratios.__getitem__)
    subject = "" if ours == "plughal" else f"{ours} is "
    found = f"{subject}{ratios[best]:.2f}x as fast as {best}"
    verdict(ratios[best] >= factor, found, f"{factor}x")


def expect_within(times: Mapping[str, list[float]], factor: float, floor: str) -> None:
    ratio = 1 / statistics.median(_ratios(times, floor))
    verdict(ratio <= factor, f"{ratio:.2f}x the time of {floor}", f"at most {factor}x")


def verdict(met: bool, found: str, target: str) -> None:
    print(f"- {'Met' if met else 'MISSED'}: {found} (target: {target}).", flush=True)


def check_equal(found: Any, expected: Any) -> None:
    if isinstance(expected, dict):
        if sorted(found.keys()) != sorted(expected):
            raise AssertionError("a contender returned other keys")
        for key, array in expected.items():
            check_equal(found[key], array)
    elif not np.array_equal(np.asarray(found), expected):
        raise AssertionError("a contender returned wrong data")


def check_same(found: Any, expected: Any) -> None:
    """Like `check_equal`, for any tree, whose types and dtypes must match too."""
    if type(found) is not type(expected):
        raise AssertionError(f"a contender returned a {type(found)} for a {type(expected)}")
    if isinstance(expected, dict):
        check_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        check_same(len(found), len(expected))
        for pair in zip(found, expected):
            check_same(*pair)
    elif hasattr(expected, "dtype"):
        check_same(found.dtype, expected.dtype)
        check_equal(found, np.asarray(expected))
    elif found != expected:
        raise AssertionError("a contender returned wrong data")


def _ratios(times: Mapping[str, list[float]], name: str, base: str = "plughal") -> list[float]:
    return [theirs / ours for theirs, ours in zip(times[name], times[base])]


def _duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"

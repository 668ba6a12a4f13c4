"""Timing contenders in turns, so that a noisy machine slows them all alike."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    #: Given the last result of each turn, untimed: checks it and cleans up.
    finish: Callable[[Any], None]


def race(contenders: Sequence[Contender], rounds: int, repeats: int = 1) -> dict[str, list[float]]:
    """Return each contender's seconds a run, round by round. A first round warms up, uncounted."""
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    order, shuffle = list(contenders), random.Random(0).shuffle
    gc.collect()
    gc.freeze()  # or each turn would go over all that the peers have imported
    for _ in range(rounds + 1):
        shuffle(order)
        for contender in order:
            run = contender.run
            gc.collect()
            start = time.perf_counter()
            for _ in range(repeats):
                result = run()
            times[contender.name].append((time.perf_counter() - start) / repeats)
            contender.finish(result)
            del result
    gc.unfreeze()
    return {name: seconds[1:] for name, seconds in times.items()}


def report(title: str, times: Mapping[str, list[float]]) -> None:
    """Print a Markdown table. Ratios are taken within each round."""
    print(f"\n### {title}\n\n| | median | ÷ plughal | middle half |\n| --- | --: | --: | --: |")
    for name, seconds in times.items():
        low, middle, high = statistics.quantiles(_ratios(times, name), n=4)
        ratio = " | " if name == "plughal" else f"{middle:.2f} | {low:.2f} to {high:.2f}"
        print(f"| {name} | {_duration(statistics.median(seconds))} | {ratio} |")
    print()


def expect_faster(times: Mapping[str, list[float]], factor: float, *peers: str) -> None:
    """Print how plughal did against the best of the contenders whose names start so."""
    ratios = {
        name: statistics.median(_ratios(times, name)) for name in times if name.startswith(peers)
    }
    best = min(ratios, key=ratios.__getitem__)
    verdict(ratios[best] >= factor, f"{ratios[best]:.2f}x as fast as {best}", f"{factor}x")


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


def _ratios(times: Mapping[str, list[float]], name: str) -> list[float]:
    return [theirs / ours for theirs, ours in zip(times[name], times["plughal"])]


def _duration(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.{1 if value < 100 else 0}f} {unit}"

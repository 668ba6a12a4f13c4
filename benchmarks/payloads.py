"""Echoes of what programs send besides fixed arrays: options, Python objects, bytes and tensors."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

import hal
from benchmarks.echoes import PIPE, Echo, Mirror, contender, pipe_contenders, pipes, plughal
from benchmarks.timing import Contender, check_same, expect_faster, expect_within, race, report

_ARRAY = "the same as an array"
_RANDOM = np.random.default_rng(0)


def keywords(rounds: int) -> None:
    def make() -> tuple[Any, ...]:
        options = {"temperature": _RANDOM.random(), "top_k": 40, "greedy": False, "stop": "</s>"}
        return _RANDOM.integers(30_000, size=(1, 32)), _RANDOM.random((1, 32)) < 0.9, options

    payload, other = make(), make()
    with hal.spawn(Mirror) as worker, pipe_contenders(payload) as peers:
        method = worker.proxy.echo_keywords

        def echo(payload: Any) -> Any:
            ids, mask, options = payload
            return method(ids, mask=mask, options=options)

        # A pipe carries the bare tuple, with no names for the method or its arguments.
        times = race([contender("plughal", echo, payload, other), *peers], rounds, None)
    report("Echo two small arrays and a dict of options, with keyword arguments", times)
    expect_faster(times, 10, PIPE)


def changing_shapes(rounds: int) -> None:
    # Too many for any cache. They hold 4 KiB on average.
    data = np.arange(2048, dtype=np.float32)
    shapes = [
        (a, b, c)
        for a in range(1, 65)
        for b in range(1, 65)
        for c in range(-(-512 // (a * b)), min(1536 // (a * b), 64) + 1)
    ]
    _RANDOM.shuffle(shapes)
    for title, wrap in (
        ("one array", lambda array: array),
        ("a dict of three", lambda array: {"ids": array, "mask": array + 1, "types": array + 2}),
    ):
        changing = [wrap(data[: a * b * c].reshape(a, b, c).copy()) for a, b, c in shapes]
        fixed = [wrap(data[:1024].reshape(8, 8, 16).copy()) for _ in shapes]
        with plughal() as one, plughal() as other, pipes() as peers:
            contenders = [
                _cycle("plughal", one, changing),
                _cycle("plughal, one shape", other, fixed),
                *(_cycle(*peer, changing) for peer in peers.items()),
            ]
            times = race(contenders, rounds, None)
        report(f"Echo {title}, with {len(shapes):,} shapes in turn", times)
        expect_faster(times, 10, PIPE)


def _cycle(name: str, echo: Echo, payloads: list[Any]) -> Contender:
    queue = collections.deque(payloads)

    def run() -> Any:
        queue.rotate()
        return echo(queue[0])

    return Contender(name, run, lambda result: check_same(result, queue[0]))


def _token_lists() -> list[list[int]]:
    return _RANDOM.integers(30_000, size=(32, 128)).tolist()


def _records() -> list[dict[str, Any]]:
    scores = _RANDOM.random(20_000).tolist()
    return [{"id": i, "score": each, "label": f"class {i % 97}"} for i, each in enumerate(scores)]


def _records_of_arrays() -> list[dict[str, Any]]:
    return [{"box": _RANDOM.random(4), "embedding": _RANDOM.random(16)} for _ in range(1000)]


def _words() -> list[str]:
    return [f"word {number}" for number in _RANDOM.integers(10**9, size=50_000)]


def python_objects(rounds: int) -> None:
    makers: dict[str, Callable[[], Any]] = {
        "32 lists of 128 ints": _token_lists,
        "20,000 small dicts": _records,
        "1,000 dicts of two small arrays": _records_of_arrays,
        "50,000 strs": _words,
    }
    for title, make in makers.items():
        payload, other = make(), make()
        with plughal() as echo, pipe_contenders(payload) as peers:
            times = race([contender("plughal", echo, payload, other), *peers], rounds, None)
        report(f"Echo {title}", times)
        expect_faster(times, 1, PIPE)


def large_bytes(rounds: int) -> None:
    arrays = [_RANDOM.integers(256, size=32 << 20, dtype=np.uint8) for _ in range(2)]
    _beside_array("32 MiB of bytes", np.ndarray.tobytes, arrays, rounds, 6)


def torch_tensor(rounds: int) -> None:
    import torch

    arrays = [_RANDOM.random(1024, np.float32) for _ in range(2)]
    _beside_array("a 4 KiB torch tensor", torch.tensor, arrays, rounds, 2.5)


def _beside_array(
    title: str, convert: Callable[[Any], Any], arrays: list[Any], rounds: int, factor: float
) -> None:
    with plughal() as one, plughal() as other:
        ours = contender("plughal", one, *map(convert, arrays))
        times = race([ours, contender(_ARRAY, other, *arrays)], rounds, None)
    report(f"Echo {title}", times)
    expect_within(times, factor, _ARRAY)

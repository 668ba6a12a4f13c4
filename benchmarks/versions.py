"""Weights that change, and weights on a device."""

import collections
import contextlib
import os
import statistics
import time
from typing import Any

import numpy as np

import hal
from benchmarks.memory import status_bytes
from benchmarks.timing import (
    Contender,
    check_equal,
    expect_faster,
    expect_within,
    race,
    report,
    verdict,
)

_NAME = f"benchmark-{os.getpid()}"
_FLOOR = "a copy in place"


def _weights(nbytes: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    return {f"layer{n}": random.random(nbytes // 40, np.float32) for n in range(10)}


class _Republisher:
    """Only the publishing is timed. Its reader moves on after each."""

    def __init__(self, name: str, weights: dict[str, Any], kept: int) -> None:
        self.name, self._weights, self._bundle = name, weights, f"{_NAME} {name}"
        self._watch, self._kept = hal.watch(self._bundle), collections.deque[Any](maxlen=kept)

    def turn(self, repeats: int) -> float:
        seconds = 0.0
        for _ in range(repeats):
            start = time.perf_counter()
            hal.publish(self._bundle, self._weights, replace=True)
            seconds += time.perf_counter() - start
            self._kept.append(self._watch.latest())
        check_equal(self._watch.latest(), self._weights)
        return seconds / repeats

    def close(self) -> None:
        hal.unlink(self._bundle)


def republishing(rounds: int) -> None:
    for title, nbytes, factor in (("40 MB", 40_000_000, 1.6), ("100 KB", 100_000, 8)):
        weights = _weights(nbytes)
        shared = {key: hal.shared_array(array.shape, array.dtype) for key, array in weights.items()}

        def copy(weights: dict[str, Any] = weights, shared: dict[str, Any] = shared) -> Any:
            for key, array in weights.items():
                shared[key][...] = array
            return shared

        ours = _Republisher("plughal", weights, 1)
        lagging = _Republisher("plughal, with a reader that keeps the last two", weights, 2)
        floor = Contender(_FLOOR, copy, lambda found, weights=weights: check_equal(found, weights))
        times = race([ours, lagging, floor], rounds, None)
        report(f"Publish {title} again, in 10 arrays", times)
        expect_within(times, factor, _FLOOR)
        ours.close()
        lagging.close()


def watching(rounds: int) -> None:
    weights = _weights(100_000)
    with hal.publish(_NAME, weights), hal.watch(_NAME) as watch:
        contenders = [
            Contender("plughal", watch.latest, lambda tree: check_equal(tree, weights)),
            Contender("attach", lambda: hal.attach(_NAME), lambda t: check_equal(t, weights)),
        ]
        times = race(contenders, rounds, None)
    report("`latest()` with nothing new", times)
    expect_faster(times, 20, "attach")
    _race_wakes(rounds)


class _Sleeper:
    def __init__(self, name: str, pipe: str) -> None:
        self._watch, self._pipe = hal.watch(name), os.open(pipe, os.O_RDONLY)
        self._watch.latest()

    def wake_times(self, by_pipe: bool, count: int) -> list[float]:
        wait = (lambda: os.read(self._pipe, 1)) if by_pipe else self._watch.next
        return [(wait(), time.monotonic())[1] for _ in range(count)]

    def idle_seconds(self, seconds: float) -> float:
        start = time.process_time()
        with contextlib.suppress(TimeoutError):
            self._watch.next(seconds)
        return time.process_time() - start


class _Waker:
    """From just before the publish or the write, until the reader has the tree or the byte."""

    def __init__(self, name: str, worker: hal.Worker, signal: Any) -> None:
        self.name, self._worker, self._signal = name, worker, signal

    def turn(self, repeats: int) -> float:
        future, starts = self._worker.submit("wake_times", self.name != "plughal", repeats), []
        for _ in range(repeats):
            time.sleep(0.01)
            starts.append(time.monotonic())
            self._signal()
        return statistics.median(np.subtract(future.result(10), starts))


def _race_wakes(rounds: int) -> None:
    tree, (reader, writer) = {"weights": np.ones(16, np.float32)}, os.pipe()
    hal.publish(_NAME, tree)
    with hal.spawn(_Sleeper, (_NAME, f"/proc/{os.getpid()}/fd/{reader}")) as worker:
        wakers = [
            _Waker("plughal", worker, lambda: hal.publish(_NAME, tree, replace=True)),
            _Waker("a bare pipe", worker, lambda: os.write(writer, b"!")),
        ]
        times = race(wakers, rounds, 9)
        used = worker.call("idle_seconds", 3.0)
    hal.unlink(_NAME)
    os.close(reader)
    os.close(writer)
    report("From a publish to a sleeping reader's having the tree", times)
    expect_within(times, 10, "a bare pipe")
    verdict(used < 0.003, f"{used * 1e3:.1f} ms of CPU in a wait of 3 s", "none to speak of")


class _Attacher:
    def __init__(self, device_id: str) -> None:
        self._device = hal.open(device_id)
        self._device.put(np.zeros(1 << 20, np.uint8)).numpy()

    def attach(self, name: str, key: str) -> tuple[float, int, Any]:
        """Return the seconds that it took, the device's new memory, and a sample."""
        device = self._device
        device.pool.trim()
        before, start = device.pool.in_use + device.pool.cached, time.perf_counter()
        tree = hal.attach(name, device=device)
        device.synchronize()
        seconds = time.perf_counter() - start
        grown = device.pool.in_use + device.pool.cached - before
        return seconds, grown, tree[key][-8:].numpy()

    def private_bytes(self, name: str) -> int:
        before = status_bytes("RssAnon")
        tree = hal.attach(name, device=self._device)
        grown = status_bytes("RssAnon") - before
        del tree
        return grown


class _RemoteAttach:
    def __init__(self, name: str, worker: hal.Worker, bundle: str, weights: Any) -> None:
        self.name, self._worker, self._bundle, self._weights = name, worker, bundle, weights
        self.grown = 0

    def turn(self, repeats: int) -> float:
        key = max(self._weights, key=lambda each: self._weights[each].nbytes)
        seconds, self.grown, sample = self._worker.call("attach", self._bundle, key)
        check_equal(sample, self._weights[key][-8:])
        return seconds


def race_attaches(backend: str, title: str, weights: Any, rounds: int, factor: float) -> None:
    with (
        hal.open(backend) as device,
        hal.publish(_NAME, weights, device=device),
        hal.publish(f"{_NAME} host", weights),
        hal.spawn(_Attacher, (device.info.id,)) as worker,
    ):
        ours = _RemoteAttach("plughal", worker, _NAME, weights)
        upload = _RemoteAttach("uploading it from a bundle", worker, f"{_NAME} host", weights)
        times = race([ours, upload], rounds)
        grown = (ours.grown + worker.call("private_bytes", _NAME)) / (1 << 20)
        report(f"Attach {title} on {device.info.name}, in a second process", times)
    expect_faster(times, factor, "uploading")
    verdict(grown < 5, f"{grown:.1f} MiB of new memory, in the pool and private", "under 5 MiB")


def device_bundle(rounds: int) -> None:
    import safetensors.numpy
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    race_attaches("vulkan", "gpt2", safetensors.numpy.load_file(path), rounds, 20)

"""An ONNX call, references in calls, a server's many clients, and isolated devices."""

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import hal
from benchmarks.timing import (
    Contender,
    check_equal,
    check_same,
    expect_faster,
    expect_within,
    race,
    report,
    verdict,
)

_BYTES = 64 << 20
_CONTEXT = multiprocessing.get_context("spawn")
_ONE_NODE = """<ir_version: 8, opset_import: ["" : 17]>
one (float[1, 1024] x) => (float[1, 1024] y) { y = Neg(x) }"""
_session: Any = None


def _new_session(source: Any) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def _load(source: bytes) -> None:
    global _session
    _session = _new_session(source)


def _run(feeds: dict[str, Any]) -> Any:
    return _session.run(None, feeds)[0]


def _checked(name: str, run: Callable[[], Any], expected: Any) -> Contender:
    def finish(result: Any) -> None:
        check_equal(result, expected)
        time.sleep(0.1)  # ONNX Runtime's threads spin for a while, at the next contender's cost

    return Contender(name, run, finish)


def onnx_call(rounds: int) -> None:
    import onnx.parser

    source = onnx.parser.parse_model(_ONE_NODE).SerializeToString()
    feeds, session = {"x": np.ones((1, 1024), np.float32)}, _new_session(source)
    pool = concurrent.futures.ProcessPoolExecutor(1, _CONTEXT, _load, (source,))
    with hal.OnnxModel(source) as model, pool:
        contenders = [
            _checked("plughal", lambda: model.run(feeds)["y"], -feeds["x"]),
            _checked("ProcessPoolExecutor", lambda: pool.submit(_run, feeds).result(), -feeds["x"]),
            _checked("in-process", lambda: session.run(None, feeds)[0], -feeds["x"]),
        ]
        times = race(contenders, rounds, 500)
    report("A model of one node, 4 KiB in and out", times)
    expect_faster(times, 4, "ProcessPoolExecutor")


class _Sizer:
    def size(self, array: Any = None) -> int:
        return _BYTES if array is None else array.nbytes

    def mark(self, tensor: Any) -> int:
        tensor[:64].fill(1)
        return _BYTES

    def echo(self, array: Any) -> Any:
        return array

    def work(self, array: Any) -> Any:
        end = time.perf_counter() + 100e-6
        while time.perf_counter() < end:
            pass
        return array


def references(rounds: int) -> None:
    source, name = np.ones(_BYTES, np.uint8), f"benchmark-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(hal.publish(name, source))
        makers: dict[str, Callable[[], Any]] = {"attached array": lambda: hal.attach(name)}
        for info in hal.devices():
            if info.index == 0:
                device = stack.enter_context(hal.open(info.id, isolated=False))
                makers[f"tensor on {info.backend}"] = functools.partial(device.put, source)
        worker = stack.enter_context(hal.spawn(_Sizer))
        check = functools.partial(check_equal, expected=_BYTES)
        for label, make in makers.items():
            worker.call("size", make())  # which opens the worker's device
            firsts = [_first_calls(worker, make()) for _ in range(5)]
            contenders = [
                Contender("plughal", functools.partial(worker.call, "size", make()), check),
                Contender("an empty call", functools.partial(worker.call, "size"), check),
            ]
            if isinstance(tensor := make(), hal.Tensor):
                mark = functools.partial(worker.call, "mark", tensor)
                contenders.append(Contender("plughal, and the worker writes to it", mark, check))
            times = race(contenders, rounds, 500)
            report(f"A repeated call with a 64 MiB {label}", times)
            first, second = (statistics.median(each) * 1e3 for each in zip(*firsts))
            print(f"- The first call takes {first:.2f} ms, and the second {second:.2f} ms.")
            expect_within(times, 3, "an empty call")


def _first_calls(worker: hal.Worker, argument: Any) -> list[float]:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        worker.call("size", argument)
        seconds.append(time.perf_counter() - start)
    return seconds


class _Caller:
    def __init__(self, name: str) -> None:
        self._client = hal.connect(name, timeout=60)

    def count(self, method: str, start: float, stop: float) -> int:
        """The calls that it makes between two times."""
        payload, count = np.ones(1024, np.float32), 0
        time.sleep(max(start - time.monotonic(), 0))
        while time.monotonic() < stop:
            result = self._client.call(method, payload)
            count += 1
        check_equal(result, payload)
        return count


def many_clients(rounds: int) -> None:
    name, seconds = f"benchmark-{os.getpid()}", 0.5
    server = _CONTEXT.Process(target=hal.serve, args=(_Sizer(), name), daemon=True)
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: (server.terminate(), server.join()))
        callers = [stack.enter_context(hal.spawn(_Caller, (name,))) for _ in range(16)]

        def counts(method: str, active: list[hal.Worker]) -> list[int]:
            start = time.monotonic() + 0.1
            futures = [caller.submit("count", method, start, start + seconds) for caller in active]
            return [future.result() for future in futures]

        for method, title in ("echo", "4 KiB echoes"), ("work", "Calls of a 100 µs method"):
            turns = [
                (counts(method, callers[:1])[0], counts(method, callers)) for _ in range(rounds + 1)
            ]
            _report_crowd(title, turns[1:], seconds)


def _report_crowd(title: str, turns: list[tuple[int, list[int]]], seconds: float) -> None:
    alone = statistics.median(one for one, _ in turns) / seconds
    together = statistics.median(sum(each) for _, each in turns) / seconds
    print(f"\n### {title} a second: {alone:,.0f} by one client, {together:,.0f} by 16\n")
    share = statistics.median(sum(each) / one for one, each in turns)
    verdict(share >= 1, f"{share:.0%} of one client's throughput", "100%")
    fairness = statistics.median(min(each) / max(each) for _, each in turns)
    verdict(fairness >= 0.8, f"the slowest makes {fairness:.0%} of the fastest's calls", "80%")


def isolated_uploads(rounds: int) -> None:
    source = np.random.default_rng(0).integers(1, 256, _BYTES, np.uint8)
    for info, staging in itertools.product(hal.devices(), "01"):
        if info.index == 0 and (info.backend == "vulkan" or staging == "0"):
            print(f"\n## {info.name}{', staging forced' * int(staging)}")
            with (
                mock.patch.dict(os.environ, HAL_VULKAN_STAGING=staging),
                hal.open(info.id, isolated=True) as far,
                hal.open(info.id, isolated=False) as near,
            ):
                times = race(
                    [_upload("plughal", far, source), _upload("local", near, source)], rounds
                )
                report(f"64 MiB to an isolated {info.id} ({info.name})", times)
                expect_within(times, 1.3, "local")
                _race_small_upload(far, near, source[:4096], rounds)


def _race_small_upload(far: hal.Device, near: hal.Device, array: Any, rounds: int) -> None:
    with hal.spawn(dict) as worker:
        call = Contender("an empty call", worker.proxy.clear, lambda none: check_same(none, None))
        times = race(
            [_upload("plughal", far, array), _upload("local", near, array), call], rounds, 300
        )
    report(f"4 KiB to an isolated {far.info.id}, and a wait", times)
    extra = statistics.median((there - here) / each for there, here, each in zip(*times.values()))
    verdict(extra <= 4, f"{extra:.1f} empty calls' time over a local one", "at most 4")


def _upload(name: str, device: hal.Device, source: Any) -> Contender:
    stream, tensor = device.stream(), device.empty(source.shape, source.dtype)

    def run() -> None:
        tensor.write(source, stream=stream)
        stream.synchronize()

    def finish(_: None) -> None:
        check_equal(tensor.numpy(), source)
        tensor.fill(0, stream=stream)
        stream.synchronize()

    return Contender(name, run, finish)

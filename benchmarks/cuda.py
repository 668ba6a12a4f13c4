"""An NVIDIA GPU, beside plain CuPy and torch. An upload is timed until the GPU has it all."""

import functools
import itertools
import logging.handlers
import os
from collections.abc import Callable, Generator
from importlib.util import find_spec
from typing import Any

import cupy
import cupyx
import numpy as np

import hal
from benchmarks.timing import Contender, check_equal, expect_faster, expect_within, race, report
from benchmarks.versions import race_attaches

_BYTES, _ARRAYS, _BUNDLE_BYTES = 64 << 20, 1000, 4_000_000_000
#: A turn's launches. So few fit CUDA's own queue, so that no launch waits for the GPU.
_LAUNCHES = 500
_TORCH_DEVICE = "cuda:0"
ACCUMULATE = """
#define HAL_BLOCK 64
extern "C" __global__ void accumulate(const unsigned* x, unsigned* y, unsigned step) {
    y[threadIdx.x] += x[threadIdx.x] * step;
}"""


def _ours(name: str, device: hal.Device, source: Any, expected: Any) -> Contender:
    stream = device.stream()

    def put() -> Any:
        tensors = device.put(source, stream=stream)
        stream.synchronize()
        return tensors

    def check(tensors: Any) -> None:
        check_equal(device.get(tensors), expected)
        # The next turn gets the same memory, and must not find the answer there.
        for tensor in tensors if isinstance(tensors, list) else [tensors]:
            tensor.fill(0, stream=stream)
        stream.synchronize()

    return Contender(name, put, check)


def _peer(name: str, upload: Callable[[], Any], expected: Any) -> Contender:
    def run() -> Any:
        result = upload()
        cupy.cuda.runtime.streamSynchronize(0)  # the default stream of both libraries
        return result

    def check(result: Any) -> None:
        arrays = result if isinstance(result, list) else [result]
        found = [cupy.asarray(array).get() for array in arrays]
        check_equal(found if isinstance(result, list) else found[0], expected)

    return Contender(name, run, check)


def route_of(device: hal.Device, source: Any) -> str:
    """Upload an array, or a list of them, and say how the bytes went. A refusal comes only once."""
    arrays, sources = source if isinstance(source, list) else [source], []

    class Watcher:
        @hal.plugin.hookimpl(wrapper=True)
        def hal_copy(self, source: hal.plugin.Memory) -> Generator[None, Any, Any]:
            sources.append(source.view)
            return (yield)

    logger, refusals = logging.getLogger("hal.cuda"), logging.handlers.BufferingHandler(100)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(refusals)
    try:
        with hal.plugin.wrap(Watcher()):
            device.put(source)
            device.synchronize()
    finally:
        logger.removeHandler(refusals)
        logger.setLevel(level)
    if all(any(np.may_share_memory(view, array) for view in sources) for array in arrays):
        return "pinned where it lies"
    reasons = "".join(f" ({record.getMessage()})" for record in refusals.buffer)
    return f"staged through pinned memory{reasons}"


def _report(title: str, times: dict[str, list[float]], route: str) -> None:
    report(title, times)
    routes = {"plughal": route, "raw pinned copy": "pinned beforehand"}
    for name in times:
        print(f"- Route of {name}: {routes.get(name, 'its own, from pageable memory')}.")


def _uploaders() -> dict[str, Callable[[Any], Any]]:
    """Neither waits for its copy. The targets are against CuPy, so torch is optional."""
    if find_spec("torch") is None:
        return {"cupy.asarray": cupy.asarray}
    import torch

    def to_torch(array: Any) -> Any:
        return torch.from_numpy(array).to(_TORCH_DEVICE, non_blocking=True)

    return {"cupy.asarray": cupy.asarray, "torch": to_torch}


def cuda_uploads(rounds: int) -> None:
    uploaders = _uploaders().items()
    random = np.random.default_rng(0)
    large = random.integers(1, 256, _BYTES, np.uint8)
    small = [random.integers(1, 256, 4096, np.uint8) for _ in range(_ARRAYS)]
    with hal.open("cuda:0") as device, hal.publish(name := f"benchmark-{os.getpid()}", large):
        print(f"\n{device.info.name}, CuPy {cupy.__version__}.")
        contenders = [
            _ours("plughal", device, large, large),
            *(_peer(peer, functools.partial(up, large), large) for peer, up in uploaders),
        ]
        times = race(contenders, rounds)
        _report("64 MiB from pageable memory", times, route_of(device, large))
        expect_faster(times, 1.5, "cupy.asarray")

        pinned, target = cupyx.empty_like_pinned(large), cupy.empty(_BYTES, np.uint8)
        pinned[...] = large
        runtime = cupy.cuda.runtime

        def raw() -> Any:
            addresses = target.data.ptr, pinned.ctypes.data
            runtime.memcpyAsync(*addresses, _BYTES, runtime.memcpyHostToDevice, 0)
            return target

        route = route_of(device, attached := hal.attach(name))
        ours = _ours("plughal", device, attached, large)
        times = race([ours, _peer("raw pinned copy", raw, large)], rounds)
        _report("64 MiB from a bundle, after its first upload", times, route)
        expect_within(times, round(1 / 0.9, 2), "raw pinned copy")

        contenders = [
            _ours("plughal", device, small, small),
            *(_peer(peer, lambda up=up: list(map(up, small)), small) for peer, up in uploaders),
        ]
        times = race(contenders, rounds)
        _report("1,000 arrays of 4 KiB", times, route_of(device, small))
        expect_faster(times, 5, "cupy.asarray")


def _launcher(name: str, launch: Callable[[], Any], read: Callable[[], Any]) -> Contender:
    """Only the queueing is timed. Each launch adds 3 to every item."""
    turns = itertools.count(1)
    return Contender(
        name, launch, lambda _: check_equal(read(), [3 * _LAUNCHES * next(turns)] * 64)
    )


def cuda_launches(rounds: int) -> None:
    ones, zeros = np.ones(64, np.uint32), np.zeros(64, np.uint32)
    with hal.open("cuda:0") as device:
        kernel, stream, (x, y) = (
            device.kernel(cuda=ACCUMULATE),
            device.stream(),
            device.put([ones, zeros]),
        )
        ours = functools.partial(stream.launch, kernel, 64, reads=x, writes=y, scalars=(3,))
        arguments = cupy.asarray(ones), cupy.asarray(zeros), np.uint32(3)
        theirs = functools.partial(cupy.RawKernel(ACCUMULATE, "accumulate"), (1,), (64,), arguments)
        contenders = [
            _launcher("plughal", ours, y.numpy),
            _launcher("cupy.RawKernel", theirs, arguments[1].get),
        ]
        times = race(contenders, rounds, _LAUNCHES)
    report("A queued launch, with two tensors and a scalar", times)
    expect_within(times, 1, "cupy.RawKernel")


def cuda_loans(rounds: int) -> None:
    from benchmarks.loans import race_loans

    race_loans("cuda:0", _TORCH_DEVICE, rounds)


def cuda_attach(rounds: int) -> None:
    random = np.random.default_rng(0)
    weights = {f"layer{n}": random.random(_BUNDLE_BYTES // 4 // 40, np.float32) for n in range(40)}
    race_attaches("cuda:0", "4 GB in 40 arrays", weights, rounds, 50)

"""Whole trees on Vulkan, and calling an operator."""

import functools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hal
from benchmarks.devices import setting, stagings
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
from benchmarks.webgpu import STORAGE
from hal.tree.mappings import mapping_of

_MIB = 1 << 20


def _finished(stream: hal.Stream, put: Callable[..., Any], *arguments: Any) -> Any:
    tensors = put(*arguments, stream=stream)
    stream.synchronize()
    return tensors


def small_leaves(rounds: int) -> None:
    device, _, peer = setting(True)
    random, stream = np.random.default_rng(0), device.stream()
    arrays = [random.integers(0, 256, 4096, np.uint8) for _ in range(1000)]
    tensors = device.put(arrays)
    buffers = [peer.device.create_buffer(size=4096, usage=STORAGE) for _ in arrays]

    def write(targets: list[Any]) -> list[Any]:
        for buffer, array in zip(targets, arrays):
            peer.queue.write_buffer(buffer, 0, array)
        peer.queue.submit([])
        peer.wait()
        return targets

    def create() -> list[Any]:
        return write([peer.device.create_buffer(size=4096, usage=STORAGE) for _ in arrays])

    def check_ours(found: list[hal.Tensor]) -> None:
        check_equal(device.get(found), arrays)

    def check_theirs(found: list[Any]) -> None:
        check_equal([peer.queue.read_buffer(buffer) for buffer in found[::100]], arrays[::100])

    put = functools.partial(_finished, stream, device.put, arrays)
    for into, ours, theirs in (
        ("new", put, create),
        ("existing", functools.partial(put, tensors), functools.partial(write, buffers)),
    ):
        contenders = [
            Contender("plughal", ours, check_ours),
            Contender("wgpu", theirs, check_theirs),
        ]
        times = race(contenders, rounds)
        report(f"put of 1,000 x 4 KiB into {into} tensors, staged", times)
        expect_faster(times, 2, "wgpu")


def many_leaves(rounds: int) -> None:
    device = setting(True)[0]
    stream, puts, gets = device.stream(), [], []
    for count in (1000, 10_000, 100_000):
        tree = {f"leaf {i}": np.full(60 + i % 5, i, np.float32) for i in range(count)}
        check = functools.partial(_check_last, device, count - 1)
        put = functools.partial(_finished, stream, device.put, tree)
        puts.append(Contender(str(count), put, check))
        gets.append(Contender(str(count), functools.partial(device.get, put()), check))
    for verb, contenders in (("put", puts), ("get", gets)):
        times = race(contenders, rounds)
        each = [statistics.median(seconds) / int(count) * 1e6 for count, seconds in times.items()]
        found = f"{verb} of 1,000, 10,000, 100,000 leaves: {', '.join(f'{us:.2f}' for us in each)}"
        verdict(each[-1] < 1.5 * each[0], f"{found} µs a leaf", "linear, within 1.5x")


def _check_last(device: hal.Device, index: int, tree: Any) -> None:
    check_equal(device.get(tree[f"leaf {index}"])[0], index)


def _gpt2() -> tuple[str, dict[str, Any]]:
    if not os.environ.get("HF_HUB_OFFLINE"):
        import safetensors.numpy
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("openai-community/gpt2", "model.safetensors")
        return "gpt2", safetensors.numpy.load_file(path)
    layer = [(1, 1, 1024, 1024), (768, 2304), (768, 768), (768, 3072), (3072, 768), 2304, 3072]
    shapes = [(50257, 768), (1024, 768), 768, 768, *(layer + [768] * 6) * 12]
    random = np.random.default_rng(0)
    weights = {str(index): random.random(shape, np.float32) for index, shape in enumerate(shapes)}
    return "random weights in gpt2's shapes", weights


def model_to_device(rounds: int) -> None:
    name, weights = _gpt2()
    with hal.publish(bundle := f"benchmark-{os.getpid()}", weights):
        attached = hal.attach(bundle)
        for staged in stagings():
            _race_model(f"{name}, from a bundle{', staged' * staged}", attached, rounds, staged)


def _race_model(title: str, attached: dict[str, Any], rounds: int, staged: bool) -> None:
    device, raw, _ = setting(staged)
    stream, tensors = device.stream(), device.put(attached)
    key = max(attached, key=lambda each: attached[each].nbytes)

    def check(found: dict[str, hal.Tensor]) -> None:
        check_equal(found[key].numpy(), attached[key])
        found[key].fill(0, stream=stream)
        stream.synchronize()

    put = functools.partial(_finished, stream, device.put, attached)
    data: Any = mapping_of(attached[key]).data
    copies, read = raw.one_copy(data)
    contenders = [
        Contender("plughal", functools.partial(put, tensors), check),
        Contender("plughal, into new tensors", put, check),
        *(
            Contender(name, copy, lambda _: check_equal(read()[-_MIB:], data[-_MIB:]))
            for name, copy in copies.items()
        ),
    ]
    times = race(contenders, rounds)
    report(title, times)
    expect_within(times, 1.15, "raw")
    device.pool.trim()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmHWM"), device.pool.cached
    put(tensors)
    # A driver's pinned memory may not count as the process's.
    extra = max(status_bytes("VmHWM") - before[0], device.pool.cached - before[1]) / _MIB
    verdict(extra < 64, f"{extra:.1f} MiB of extra host memory", "under 64 MiB")

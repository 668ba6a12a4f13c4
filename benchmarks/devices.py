"""Vulkan: transfers, launches, replay and allocation, beside wgpu and raw calls on one driver."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import hal
from benchmarks.raw_vulkan import Raw
from benchmarks.timing import Contender, check_equal, expect_faster, expect_within, race, report
from benchmarks.webgpu import STORAGE, Wgpu
from plughal_vulkan.instance import adapters

COUNT_GLSL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Counts { uint counts[]; };
void main() { counts[gl_GlobalInvocationID.x] += 1; }
"""
_WGSL = """
@group(0) @binding(0) var<storage, read_write> counts: array<u32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) { counts[id.x] += 1u; }
"""


@functools.cache
def setting(staged: bool) -> tuple[hal.Device, Raw, Wgpu]:
    with mock.patch.dict(os.environ, HAL_VULKAN_STAGING=str(int(staged))):
        device = hal.open("vulkan:0")
    print(f"\n## {device.info.name}, {'staging forced' if staged else 'as it opens'}")
    return device, Raw(staged), Wgpu(device.info.name)


def stagings() -> tuple[bool, ...]:
    """Whether to force staging. A discrete GPU stages anyway."""
    return (False,) if adapters()[0].is_discrete else (False, True)


def _our_transfers(device: hal.Device, nbytes: int) -> dict[str, Callable[..., Any]]:
    tensor, stream = device.empty(nbytes, np.uint8), device.stream()

    def move(array: Any, out: Any) -> Any:
        if array is not None:
            tensor.write(array, stream=stream)
        return stream.synchronize() if out is None else tensor.numpy(out, stream=stream)

    return dict.fromkeys(("up", "down", "both"), move)


def _mover(name: str, moves: dict[str, Callable[..., Any]], way: str, array: Any) -> Contender:
    out = np.zeros_like(array)
    moves["up"](array, None)

    def finish(_: Any) -> None:
        if way == "up":
            moves["down"](None, out)
        check_equal(out, array)
        out[...] = 0
        if way != "down":
            moves["up"](out, None)

    arguments = None if way == "down" else array, None if way == "up" else out
    return Contender(name, functools.partial(moves[way], *arguments), finish)


def vulkan_transfers(rounds: int) -> None:
    for staged in stagings():
        device, raw, peer = setting(staged)
        hows = ["write_buffer", "staging"] + ["mapped"] * (peer.can_map and not staged)
        for nbytes, ways in ((4096, ["both"]), (64 << 20, ["up", "down"])):
            array = np.random.default_rng(0).integers(1, 256, nbytes, np.uint8)
            entrants = {"plughal": _our_transfers(device, nbytes), "raw": raw.transfers(nbytes)}
            entrants |= {f"wgpu, {how}": peer.transfers(nbytes, how) for how in hows}
            for way in ways:
                contenders = [_mover(name, moves, way, array) for name, moves in entrants.items()]
                times = race(contenders, rounds, 300 if way == "both" else 3)
                title = "4 KiB up and back" if way == "both" else f"64 MiB {way}"
                report(f"{title}{', staged' * staged}", times)
                expect_faster(times, 3 if way == "both" else 1.5, "wgpu")
                if way != "both":
                    expect_within(times, 1.15, "raw")
                elif staged:
                    expect_within(times, 2, "raw")


def counter(name: str, run: Callable[[], Any], read: Callable[[], Any], step: int) -> Contender:
    """Each turn must add `step` to every item."""
    expected = 0

    def finish(_: Any) -> None:
        nonlocal expected
        expected += step
        check_equal(read(), np.full(64, expected))

    return Contender(name, run, finish)


def vulkan_launches(rounds: int) -> None:
    device, raw, peer = setting(False)
    kernel, stream = device.kernel(glsl=COUNT_GLSL), device.stream()
    once, often = device.zeros(64, np.uint32), device.zeros(64, np.uint32)
    with stream.capture() as capture:
        for _ in range(100):
            stream.launch(kernel, 64, writes=[often])

    def launch() -> None:
        stream.launch(kernel, 64, writes=[once])
        stream.synchronize()

    def replay() -> None:
        capture.replay()
        stream.synchronize()

    for run, tensor, count, repeats in ((launch, once, 1, 300), (replay, often, 100, 20)):
        raw_run, read = raw.launches(COUNT_GLSL, 256, count)
        contenders = [
            counter("plughal", run, tensor.numpy, count * repeats),
            counter("raw", raw_run, read, count * repeats),
            counter("wgpu", *peer.launches(_WGSL, 256, count), count * repeats),
        ]
        times = race(contenders, rounds, repeats)
        if count == 1:
            report("Launch and wait", times)
            expect_faster(times, 1.2, "wgpu")
        else:
            report("Replay of 100 small launches, each after the last", times)
            expect_within(times, 1.3, "raw")


def vulkan_allocation(rounds: int) -> None:
    device, _, peer = setting(False)
    for label, nbytes in (("4 KiB", 4096), ("16 MiB", 16 << 20)):

        def ours(nbytes: int = nbytes) -> int:
            tensor = device.empty(nbytes, np.uint8)
            tensor.free()
            return tensor.nbytes

        def theirs(nbytes: int = nbytes) -> int:
            buffer = peer.device.create_buffer(size=nbytes, usage=STORAGE)
            buffer.destroy()
            return int(buffer.size)

        def finish(size: int, nbytes: int = nbytes) -> None:
            check_equal(size, nbytes)
            peer.wait()

        contenders = [Contender("plughal", ours, finish), Contender("wgpu", theirs, finish)]
        times = race(contenders, rounds, 300)
        report(f"Allocate and free {label}", times)
        expect_faster(times, 1, "wgpu")

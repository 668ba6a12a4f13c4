"""What one command costs the thread that queues it, on Vulkan, beside wgpu and plughal's floors."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import wgpu

import hal
from benchmarks.devices import setting, stagings
from benchmarks.timing import check_equal, expect_within, race, report, verdict
from benchmarks.webgpu import STORAGE, Wgpu

_GLSL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) buffer Y { uint y[]; };
layout(push_constant) uniform Scalars { uint step; };
void main() { y[gl_GlobalInvocationID.x] += x[gl_GlobalInvocationID.x] * step; }
"""
_WGSL = """
@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> y: array<u32>;
var<immediate> step: u32;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) { y[id.x] += x[id.x] * step; }
"""
_ONES = np.ones(64, np.uint32)
#: A turn's launches, and the tensors that they go through: no pair of them comes twice in a turn.
_LAUNCHES, _TENSORS = 1000, 40


@dataclass
class Queuer:
    """A contender that is timed by its own thread's CPU time, and waits for the device untimed."""

    name: str
    #: Queues so many commands, and returns what `finish` takes.
    run: Callable[[int], Any]
    finish: Callable[[Any], None]

    def turn(self, repeats: int) -> float:
        start = time.thread_time()
        result = self.run(repeats)
        seconds = time.thread_time() - start
        self.finish(result)
        return seconds / repeats


def _plan(new_tensors: bool, new_scalars: bool) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Each launch's input, output and scalar, and what each output gains in a turn."""
    pairs = (
        itertools.product(range(_TENSORS), repeat=2) if new_tensors else itertools.repeat((0, 0))
    )
    steps = [(x, y, 1 + n * new_scalars) for n, (x, y) in zip(range(_LAUNCHES), pairs)]
    return steps, [sum(step for _, y, step in steps if y == each) for each in range(_TENSORS)]


def _our_launches(device: hal.Device, steps: list[Any], gains: list[int]) -> Queuer:
    kernel, stream = device.kernel(glsl=_GLSL), device.stream()
    xs, ys = ([device.put(_ONES * value) for _ in range(_TENSORS)] for value in (1, 0))

    def run(_: int) -> None:
        for x, y, step in steps:
            stream.launch(kernel, 64, reads=xs[x], writes=ys[y], scalars=(step,))
        stream.record()

    def finish(_: None) -> None:
        check_equal([y.numpy() for y in ys], np.outer(gains, _ONES))
        for y in ys:
            y.write(_ONES * 0)
        stream.synchronize()

    return Queuer("plughal", run, finish)


def _their_launches(peer: Wgpu, steps: list[Any], gains: list[int]) -> Queuer:
    """One pass. It sets the bind group and the scalar only if they change."""
    device, queue = peer.device, peer.queue
    kinds = enumerate(("read-only-storage", "storage"))
    layout = device.create_bind_group_layout(
        entries=[
            {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for index, kind in kinds
        ]
    )
    pipeline = device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout], immediate_size=4),
        compute={"module": device.create_shader_module(code=_WGSL)},
    )
    xs, ys = (
        [device.create_buffer_with_data(data=_ONES * value, usage=STORAGE) for _ in range(_TENSORS)]
        for value in (1, 0)
    )
    scalar = np.zeros(1, np.uint32)

    def run(_: int) -> None:
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        last_y = last_step = None
        for x, y, step in steps:
            if y != last_y:
                entries = [
                    {"binding": 0, "resource": {"buffer": xs[x]}},
                    {"binding": 1, "resource": {"buffer": ys[y]}},
                ]
                compute.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
                last_y = y
            if step != last_step:
                scalar[0] = last_step = step
                compute.set_immediates(0, scalar, 0, 4)
            compute.dispatch_workgroups(1)
        compute.end()
        queue.submit([encoder.finish()])

    def finish(_: None) -> None:
        found = [np.frombuffer(queue.read_buffer(y), np.uint32) for y in ys]
        check_equal(found, np.outer(gains, _ONES))
        for y in ys:
            queue.write_buffer(y, 0, _ONES * 0)
        queue.submit([])
        peer.wait()

    return Queuer("wgpu", run, finish)


def queued_launches(rounds: int) -> None:
    device, _, peer = setting(False)
    for title, new_tensors, new_scalars in (
        ("the same two tensors and scalar", False, False),
        ("the same two tensors, and a new scalar", False, True),
        ("two new tensors", True, False),
    ):
        plan = _plan(new_tensors, new_scalars)
        contenders = [_our_launches(device, *plan), _their_launches(peer, *plan)]
        times = race(contenders, rounds, _LAUNCHES)
        report(f"A queued launch, with {title}", times)
        expect_within(times, 1, "wgpu")


def _repeated(name: str, step: Callable[[], hal.Tensor], expected: Any) -> Queuer:
    def run(repeats: int) -> hal.Tensor:
        for _ in range(repeats):
            result = step()
        return result

    return Queuer(name, run, lambda tensor: check_equal(tensor.numpy(), expected))


def small_puts(rounds: int) -> None:
    array = np.arange(1024, dtype=np.float32)
    for staged in stagings():
        device = setting(staged)[0]

        def by_hand(device: hal.Device = device) -> hal.Tensor:
            tensor = device.empty(array.shape, array.dtype)
            tensor.write(array)
            return tensor

        contenders = [
            _repeated("plughal", lambda device=device: device.put(array), array),
            _repeated("in a dict", lambda device=device: device.put({"x": array})["x"], array),
            _repeated("empty and write", by_hand, array),
        ]
        times = race(contenders, rounds, 1000)
        report(f"put of one 4 KiB array{', staged' * staged}", times)
        expect_within(times, 2, "empty and write")


class _Triple(hal.Operator):
    def kernels(self, device: hal.Device) -> hal.Kernel:
        return device.kernel(glsl=_GLSL.replace("] +=", "] ="))

    def outputs(self, x: hal.TensorSpec) -> hal.TensorSpec:
        return x

    def run(self, call: hal.OperatorCall, x: hal.Tensor) -> None:
        call.stream.launch(call.kernels, 64, reads=x, writes=call.out, scalars=[3])


def operator_call(rounds: int) -> None:
    device = setting(False)[0]
    stream, (x, y, own_x, own_y) = device.stream(), (device.put(_ONES) for _ in range(4))
    with stream.capture() as capture:
        stream.launch(_Triple().kernels(device), 64, reads=own_x, writes=own_y, scalars=[3])
    operator, build = stream.resource.build_static(_Triple(), x), stream.resource.build_static

    def by_hand() -> hal.Tensor:
        own_x.copy_from(x, stream=stream)
        capture.replay()
        y.copy_from(own_y, stream=stream)
        return y

    floor = "a bare replay and two copies"
    steps = {
        "plughal": lambda: operator(x),
        "with out=": lambda: operator(x, out=y),
        "looked up each time": lambda: build(_Triple(), x)(x),
        floor: by_hand,
    }
    times = race([_repeated(name, step, _ONES * 3) for name, step in steps.items()], rounds, 300)
    report("A static operator, op(x)", times)
    expect_within(times, 1.2, floor)


def growing_cache(rounds: int) -> None:
    device = setting(False)[0]
    kernel, stream = device.kernel(glsl=_GLSL), device.stream()
    cache, total = device.zeros((4000, 64), np.uint32), device.put(_ONES)

    def run(count: int) -> int:
        total.fill(0, stream=stream)
        for index in range(count):
            cache[index].fill(1, stream=stream)
            stream.launch(kernel, 64, reads=cache[: index + 1], writes=total, scalars=(1,))
        return count

    queuer = Queuer("plughal", run, lambda count: check_equal(total.numpy(), _ONES * count))
    turns = [(queuer.turn(400), queuer.turn(4000)) for _ in range(rounds + 1)][1:]
    few, many = (statistics.median(each) * 1e6 for each in zip(*turns))
    print(f"\n### A step of a growing cache: {few:.1f} µs of 400 steps, {many:.1f} µs of 4,000\n")
    ratio = statistics.median(second / first for first, second in turns)
    verdict(ratio <= 1.5, f"{ratio:.2f}x the time, for ten times the rows", "the same")

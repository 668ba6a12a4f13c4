"""What the Vulkan backend submits to several queues, against the specification's rules."""

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.kernels import Kernels
from hal.testing.model import Program
from support import vulkan_queues
from support.variants import prepare
from support.vulkan_queues import order as rules

pytestmark = pytest.mark.vulkan
VARIANTS = ("vulkan", "vulkan-staged", "vulkan-noncoherent")


@pytest.fixture
def open_stand_in(request, monkeypatch):
    """It returns a device, which is closed with the test, and the `Order` that judges it."""

    def open_it(variant="vulkan-staged", seed=0, is_validated=False):
        name = prepare(request, variant)
        monkeypatch.setenv("HAL_VULKAN_VALIDATION", str(int(is_validated)))
        order = vulkan_queues.install(monkeypatch.setattr, seed)
        request.addfinalizer((device := hal.open(name)).close)
        return device, order

    return open_it


def run_program(device, seed, steps=250, callbacks=False):
    Program(device, seed, launches=seed >= 10, callbacks=callbacks).run(steps)
    device.close()


@pytest.mark.parametrize("seed", range(25))
def test_the_suites_random_programs_keep_the_rules(open_stand_in, seed):
    device, order = open_stand_in(VARIANTS[seed % 3], seed)
    run_program(device, seed, callbacks=seed % 2 == 1)
    assert order.faults == []
    assert set(order.pairs) == {"host", "along", "across"}


@pytest.mark.parametrize("is_validated", [False, True])
def test_under_validation_the_host_learns_of_each_queue_from_that_queue(
    open_stand_in, is_validated
):
    """The specification lets one wait stand for others, but the layer then reports hazards."""
    device, order = open_stand_in(is_validated=is_validated)
    run_program(device, 11, steps=500)
    assert order.faults == []
    assert (order.inferences == 0) == is_validated


def pass_semaphores_on(device):
    tensor = device.zeros(4, "u4")
    for number in range(20):
        tensor.fill(number, stream=device.stream())
        device.pool.trim()
        if number % 2:
            assert tensor.numpy().tolist() == [number] * 4


def test_a_dropped_streams_semaphore_goes_on_rising_on_another_queue(open_stand_in):
    device, order = open_stand_in()
    pass_semaphores_on(device)
    assert order.faults == []
    assert order.moved_semaphores


def time_streams(device):
    streams, tensor = [device.stream() for _ in range(3)], device.zeros(4, "u4")
    for stream in streams * 10:
        device.zeros(4, "u4", stream=stream)
        stream.record(timing=True)  # which is dropped before it is taken
    for stream in streams * 10:
        stream.record(timing=True)  # and this one before it is submitted
        start = stream.record(timing=True)
        tensor.fill(1, stream=stream)
        assert stream.record(timing=True).elapsed_since(start) >= 0


def test_a_query_is_not_read_or_reused_while_it_is_pending(open_stand_in):
    device, order = open_stand_in()
    time_streams(device)
    assert order.faults == []


UNIFORM = """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) uniform Step { uint step; };
layout(binding = 1) buffer Total { uint total; };
void main() { atomicAdd(total, step); }"""


def launch_on_what_kernels_wrote(device):
    """One kernel writes both the count of another's workgroups, and its uniform block."""
    step, add = Kernels(device)["step"], device.kernel(glsl=UNIFORM)
    count, total = device.zeros(1, "u4"), device.zeros(1, "u4")
    first, second = device.stream(), device.stream()
    for writer, reader in ((first, first), (first, second), (second, first)):
        count.fill(0, stream=writer)
        writer.launch(step, 1, writes=count, scalars=[3])
        reader.launch(add, groups=count, reads=count, writes=total)
    assert total.numpy().tolist() == [27]


def test_counts_of_workgroups_and_uniform_blocks_are_visible_to_their_launch(open_stand_in):
    device, order = open_stand_in()
    launch_on_what_kernels_wrote(device)
    assert order.faults == []


def move_trees(device):
    arrays = [np.full(100 + n, n, "u4") for n in range(20)]
    streams = [device.stream() for _ in range(3)]
    for writer, reader in zip(streams * 3, streams[1:] * 4):
        found = device.get(device.put(arrays, stream=writer), stream=reader)
        assert list(map(np.sum, found)) == list(map(np.sum, arrays))


@pytest.mark.parametrize("variant", VARIANTS)
def test_batches_of_small_arrays_keep_the_rules(open_stand_in, variant):
    device, order = open_stand_in(variant)
    move_trees(device)
    assert order.faults == []


def without_hook(name):
    return lambda patch, hooks: patch.setattr(hooks, name, lambda *arguments: None)


def changed(name, value):
    return lambda patch, hooks: patch.setattr(f"plughal_vulkan.{name}", value)


def without_access(barrier, side, bits):
    def sabotage(patch, hooks):
        from plughal_vulkan import batch

        patch.setattr(found := getattr(batch, barrier), side, getattr(found, side) & ~bits)

    return sabotage


def polls_that_lie(patch, hooks):
    """The backend's own polls, of whether a command buffer or a query is free, always say yes."""
    from plughal_vulkan.streams import Stream

    reached = Stream.reached
    patch.setattr(hooks, "hal_sync", lambda event, timeout: reached(*event, timeout))
    patch.setattr(Stream, "reached", lambda *arguments: True)


def waits_that_lie(patch, hooks):
    patch.setattr(hooks, "hal_sync", lambda event, timeout: True)


def semaphores_that_restart(patch, hooks):
    take = (device := hooks.owner._device).take_semaphore
    patch.setattr(device, "take_semaphore", lambda: (take()[0], 0))


def a_program(device):
    run_program(device, 11)


SABOTAGE = {
    "no waits": (without_hook("hal_wait"), a_program, "not ordered"),
    "no barriers": (without_hook("hal_barrier"), a_program, "not ordered"),
    "waits in one stage": (
        changed("streams._ALL_COMMANDS", rules.TRANSFER),
        a_program,
        "then shader",
    ),
    "shaders' writes stay in a cache": (
        without_access("_BETWEEN", "srcAccessMask", rules.SHADER_WRITE),
        a_program,
        "not visible: shader write",
    ),
    "stale uniform blocks": (
        without_access("_BETWEEN", "dstAccessMask", rules.UNIFORM_READ),
        launch_on_what_kernels_wrote,
        "not visible: shader write",
    ),
    "stale counts": (
        without_access("_BETWEEN", "dstAccessMask", rules.INDIRECT_READ),
        launch_on_what_kernels_wrote,
        "then indirect read",
    ),
    "no barrier for the host": (
        without_access("_TO_HOST", "dstAccessMask", rules.HOST_READ),
        move_trees,
        "then host read",
    ),
    "no flush": (without_hook("hal_flush"), move_trees, "not flushed"),
    "no invalidate": (without_hook("hal_invalidate"), move_trees, "not invalidated"),
    "the host does not wait": (waits_that_lie, a_program, "then host"),
    "early frees": (waits_that_lie, a_program, "still pending: vkDestroyBuffer"),
    "early reuse": (polls_that_lie, a_program, "still pending: vkBeginCommandBuffer"),
    "early queries": (polls_that_lie, time_streams, "still pending: vkCmdResetQueryPool"),
    "values that fall": (semaphores_that_restart, pass_semaphores_on, "signals out of order"),
    "signals that race": (waits_that_lie, pass_semaphores_on, "signals out of order"),
}


@pytest.mark.parametrize("name", SABOTAGE)
def test_the_stand_in_notices_sabotage(open_stand_in, monkeypatch, name):
    sabotage, work, expected = SABOTAGE[name]
    device, order = open_stand_in("vulkan-noncoherent")
    sabotage(monkeypatch, inner_of(device).hooks)
    work(device)
    assert any(expected in fault for fault in order.faults), order.faults[:5]

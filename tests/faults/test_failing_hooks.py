"""Fail the Nth hook call of a typical program, for every N."""

import contextlib
import gc
import itertools
import os

import pytest

import hal
from hal.plugin import hookimpl, wrap
from hal.plugin.discovery import host_hooks
from hal.plugin.dispatch import wrap_each
from hal.testing.kernels import Kernels
from support import programs
from support.processes import holdings, wait_for_holdings
from support.service import Service
from support.variants import VARIANTS, prepare

#: What the contract lets a hook raise if it has no room. Those that give things back cannot fail.
DEVICE_HOOKS = "open alloc stream kernel capture copy fill launch replay record wait barrier"
HOST_HOOKS = (
    "create extend map write commit attach refer follow unlink list collect "
    "alloc export import lease listen locate accept connect send recv post_board open_board"
)


class Saboteur:
    """Fails one call, and counts what is alive."""

    def __init__(self, number, error):
        self.left, self.error, self.live, self.is_armed = number, error, 0, True

    def attempt(self, name):
        self.left -= self.is_armed
        if self.is_armed and self.left == -1:
            raise self.error(f"hal_{name} was made to fail.")
        result = yield
        self.live += name in ("alloc", "stream", "kernel", "capture")
        return result

    @hookimpl(wrapper=True)
    def hal_free(self):
        self.live -= 1
        return (yield)

    hal_drop = hal_free


def _failing(name):
    def hook(self):
        return (yield from self.attempt(name))

    return hookimpl(wrapper=True)(hook)


DeviceSaboteur, HostSaboteur = (
    type("Failing", (Saboteur,), {f"hal_{name}": _failing(name) for name in names.split()})
    for names in (DEVICE_HOOKS, HOST_HOOKS)
)
# An isolated device takes a new process for each N.
DEVICES = [
    pytest.param(name, marks=[*each.marks, *[pytest.mark.soak] * ("isolated" in name)])
    for name, each in VARIANTS.items()
]


def on_devices(plugin):
    """Not on the host hooks that carry an isolated device's commands, which are tested below."""
    spared = host_hooks()
    return wrap_each(lambda hooks: object() if hooks is spared else plugin)


def survives(backend, saboteur):
    with contextlib.suppress(saboteur.error), hal.open(backend) as device:
        with contextlib.suppress(saboteur.error):
            programs.use_device(device, Kernels(device))
        saboteur.is_armed = False
        try:
            programs.use_device(device, Kernels(device))
        except hal.DeviceLostError:
            assert saboteur.error is hal.DeviceLostError
        except hal.OutOfMemoryError:
            pytest.fail("one failure has made the device unusable")


@pytest.mark.parametrize("variant", DEVICES)
@pytest.mark.parametrize("error", [hal.OutOfMemoryError, hal.DeviceLostError])
def test_the_error_is_typed_the_device_usable_or_lost_and_nothing_leaks(request, variant, error):
    backend = prepare(request, variant)
    gc.collect()  # earlier tests' devices, whose frees would be counted
    for number in itertools.count():
        with on_devices(saboteur := DeviceSaboteur(number, error)):
            survives(backend, saboteur)
        assert saboteur.live == 0, number
        if saboteur.left >= 0:
            break
    assert number > 10


def share_and_call():
    programs.use_bundles()
    with (
        hal.Server(Service(), "service").start(),
        hal.open("shm") as device,
        hal.connect("service", call_timeout=30) as client,
    ):
        programs.use_client(client)
        programs.use_references(client, device)


def test_a_host_hook_that_fails_is_a_typed_error_and_nothing_leaks(shm_folder):
    share_and_call()
    gc.collect()
    before = holdings()
    for number in itertools.count():
        with wrap(saboteur := HostSaboteur(number, hal.OutOfMemoryError)):
            try:
                share_and_call()
            except hal.HalError as error:
                assert not isinstance(error, hal.CallTimeoutError), number  # noqa: PT017
        wait_for_holdings(before)
        assert os.listdir(shm_folder) == [], number
        if saboteur.left >= 0:
            break
    assert number > 50

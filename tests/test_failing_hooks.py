"""Fail the Nth hook call of a typical program, for every N."""

import contextlib
import gc
import itertools

import numpy as np
import pytest

import hal
from hal.plugin import hookimpl, wrap
from hal.testing.kernels import Kernels
from support.variants import VARIANTS, prepare

#: What the contract lets a hook raise if it has no room. Those that give things back cannot fail.
FALLIBLE = (
    "alloc",
    "stream",
    "kernel",
    "capture",
    "copy",
    "fill",
    "launch",
    "replay",
    "record",
    "wait",
    "barrier",
)
EXPECTED = [(value * 3 + 1) * 3 + 1 for value in (5, 5, 2, 3)]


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


for _name in FALLIBLE:
    setattr(Saboteur, f"hal_{_name}", _failing(_name))


def program(device):
    tree = device.put({"small": np.arange(4, dtype="u4"), "large": np.ones(1 << 16, "u4")})
    stream, tensor = device.stream(), device.empty(4, "u4")
    tensor.copy_from(tree["small"], stream=stream)
    tensor[:2].fill(5)
    with stream.capture() as capture:
        stream.launch(Kernels(device)["step"], 4, writes=tensor, scalars=[1])
    capture.replay()
    capture.replay(device.stream())
    return device.get([tensor, tree["large"]])[0].tolist()


LOCAL = [pytest.param(n, marks=v.marks) for n, v in VARIANTS.items() if "isolated" not in n]


def survives(backend, saboteur):
    with contextlib.suppress(saboteur.error), hal.open(backend) as device:
        with contextlib.suppress(saboteur.error):
            assert program(device) == EXPECTED
        saboteur.is_armed = False
        try:
            assert program(device) == EXPECTED
        except hal.DeviceLostError:
            assert saboteur.error is hal.DeviceLostError
        except hal.OutOfMemoryError:
            pytest.fail("one failure has made the device unusable")


@pytest.mark.parametrize("variant", LOCAL)
@pytest.mark.parametrize("error", [hal.OutOfMemoryError, hal.DeviceLostError])
def test_the_error_is_typed_the_device_usable_or_lost_and_nothing_leaks(request, variant, error):
    backend = prepare(request, variant)
    gc.collect()  # earlier tests' devices, whose frees would be counted
    for number in itertools.count():
        with wrap(saboteur := Saboteur(number, error)):
            survives(backend, saboteur)
        assert saboteur.live == 0, number
        if saboteur.left >= 0:
            break
    assert number > 10

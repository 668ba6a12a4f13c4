"""The suite's pytest plugin: its fixtures, and a marker for each capability."""

import threading
from collections.abc import Callable, Iterator

import pytest

from hal._facade import inner_of
from hal.device.device import Device
from hal.device.stream import Stream
from hal.ipc.client.worker import Worker, spawn
from hal.kernels.tools import find_compiler
from hal.opening import open as open_device
from hal.operators.resource import StreamResource
from hal.testing.borrower import Borrower
from hal.testing.kernels import Kernels

pytest.register_assert_rewrite("hal.testing.comparing", "hal.testing.model")
pytest_plugins = ["hal.testing.hosting"]


def _lacks_kernels(device: Device) -> str | None:
    """One that has kernel hooks, and cannot run the suite's kernels, fails the tests of those."""
    hooks = inner_of(device).hooks
    if "hal_kernel" not in hooks.present:
        return "it has no kernel hooks"
    is_glsl = hooks.owner.kernel_forms == ("spirv",) and not hooks.owner.conformance_kernels
    return "glslang is not installed" if is_glsl and find_compiler() is None else None


def _lacks_dlpack(device: Device) -> str | None:
    try:
        device.empty(1, "u1", "host").__dlpack_device__()
    except BufferError:
        return "its host memory is not coherent, or is another process's"
    return None


def _lacks_addresses(device: Device) -> str | None:
    span = inner_of(device.empty(1, "u1")).span()
    return "its memory has no address" if span and span.block.memory.address is None else None


def _lacks_hook(name: str) -> Callable[[Device], str | None]:
    return lambda device: None if name in inner_of(device).hooks.present else f"it has no {name}"


#: Each capability's description, and a function that says why a device lacks it, if it does.
CAPABILITIES: dict[str, tuple[str, Callable[[Device], str | None]]] = {
    "kernels": ("runs kernels", _lacks_kernels),
    "addresses": ("lets kernels follow addresses", _lacks_addresses),
    "dlpack": ("shares host tensors through DLPack", _lacks_dlpack),
    "borrow": ("takes other libraries' memory", _lacks_hook("hal_borrow")),
    "export": ("passes memory to other processes", _lacks_hook("hal_export")),
    "events": ("passes events to other processes", _lacks_hook("hal_export_event")),
    "timing": ("times its work by its own clock", _lacks_hook("hal_stamp")),
    "register": ("copies from shared host memory in place", _lacks_hook("hal_register")),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--hal-backend", help="the backend that the conformance suite runs on")


def pytest_configure(config: pytest.Config) -> None:
    for name, (description, _) in CAPABILITIES.items():
        config.addinivalue_line("markers", f"{name}: needs a backend that {description}")


@pytest.fixture
def backend(request: pytest.FixtureRequest) -> str:
    name: str = request.config.getoption("--hal-backend")
    return name


@pytest.fixture
def device(request: pytest.FixtureRequest, backend: str) -> Iterator[Device]:
    with open_device(backend) as device:
        for name, (_, why_not) in CAPABILITIES.items():
            if request.node.get_closest_marker(name) and (reason := why_not(device)):
                pytest.skip(f"{device.info.id} lacks the capability {name!r}: {reason}")
        yield device


@pytest.fixture
def kernels(device: Device) -> Kernels:
    return Kernels(device)


@pytest.fixture
def resource(device: Device) -> StreamResource:
    return device.stream().resource


@pytest.fixture
def borrower(device: Device) -> Iterator[Worker]:
    with spawn(Borrower, restart=True) as worker:
        yield worker


@pytest.fixture
def hold(device: Device) -> Iterator[Callable[[Stream], Callable[[], None]]]:
    """`release = hold(stream)` keeps later work on a stream from running until `release()`."""
    gates: list[threading.Event] = []

    def hold_up(stream: Stream) -> Callable[[], None]:
        gates.append(gate := threading.Event())
        stream.callback(gate.wait)
        return gate.set

    yield hold_up
    for gate in gates:
        gate.set()

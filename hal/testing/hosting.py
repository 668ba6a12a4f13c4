"""The fixtures and markers of the tests of channels and the store, which need no device."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from hal.config import backend_choice
from hal.errors import WorkerDiedError
from hal.ipc.client.worker import Worker, spawn
from hal.plugin.discovery import Host, installed, load_backend, new_hooks
from hal.plugin.specs import HOST_ROLES
from hal.testing.peer import PATIENCE_SECONDS, Party

_PROGRAM_SECONDS = 100
_PRELUDE = """
import os, signal
import numpy as np
import hal

class Echo:
    def echo(self, tree):
        return tree

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

"""


def pytest_configure(config: pytest.Config) -> None:
    for role in HOST_ROLES:
        config.addinivalue_line("markers", f"{role}: needs a backend that supplies the {role}")


@pytest.fixture
def host_backend(request: pytest.FixtureRequest) -> str:
    choice = backend_choice(request.config.getoption("--hal-backend"))
    assert choice is not None
    return choice.backend


@pytest.fixture
def host(request: pytest.FixtureRequest, host_backend: str) -> Host:
    """The backend under test. Hooks that would fall through to another do not count as its own."""
    reference = installed()[host_backend]
    roles = new_hooks(load_backend(reference)).roles
    for role, hooks in HOST_ROLES.items():
        if request.node.get_closest_marker(role) and role not in roles:
            pytest.skip(f"{host_backend} lacks the capability {role!r}: it has no hal_{hooks[0]}")
    return Host(host_backend, reference, "the conformance suite")


@pytest.fixture
def here(host: Host) -> Iterator[Party]:
    """This process's side."""
    party = Party()
    party.begin(tuple(host), None)
    yield party
    party.end()


@pytest.fixture
def host_hooks(here: Party) -> Any:
    return here.hooks


@pytest.fixture(scope="module")
def idle_peers() -> Iterator[dict[Host, Worker]]:
    """A process is slow to start, so one that survives its test serves the next."""
    workers: dict[Host, Worker] = {}
    yield workers
    for worker in workers.values():
        worker.close()


@pytest.fixture
def peer(host: Host, idle_peers: dict[Host, Worker]) -> Iterator[Any]:
    """The proxy of a `Party` in another process."""
    worker = idle_peers.pop(host, None) or spawn(Party, call_timeout=_PROGRAM_SECONDS)
    try:
        worker.call("begin", tuple(host), dict(os.environ))
        yield worker.proxy
        worker.call("end")
        idle_peers[host] = worker
    except WorkerDiedError:
        pass  # the test has killed it
    finally:
        if host not in idle_peers:
            worker.close()


@pytest.fixture
def kill_peer(peer: Any) -> Callable[[], None]:
    """Call it to have the peer killed. The process is gone on return."""

    def kill() -> None:
        with pytest.raises(WorkerDiedError):
            peer.die()

    return kill


@pytest.fixture
def fork_peer(peer: Any) -> Iterator[Callable[[bool], None]]:
    """Call it, with the argument of `Party.fork`, to give the peer a child until the test ends."""
    children: list[int] = []
    yield lambda runs_handlers: children.append(peer.fork(runs_handlers))
    for child in children:
        os.kill(child, signal.SIGKILL)


@pytest.fixture
def listening(here: Party) -> tuple[Any, str]:
    return here.listen()


@pytest.fixture
def connect_peer(here: Party, peer: Any, listening: tuple[Any, str]) -> Callable[[], Any]:
    """Call it to have the peer connect, and to get this process's end of the channel."""

    def connect() -> Any:
        listener, address = listening
        pid, deadline = peer.pid(), time.monotonic() + PATIENCE_SECONDS
        peer.connect(address)
        while (channel := here.accept(listener, pid, 0.05)) is None:
            assert time.monotonic() < deadline, "hal_accept gives no channel"
        return channel

    return connect


@pytest.fixture
def channel(connect_peer: Callable[[], Any]) -> Any:
    return connect_peer()


@pytest.fixture
def name() -> str:
    """A name for a listener or a bundle, which nothing else has."""
    return f"conformance {os.urandom(8).hex()}"


@pytest.fixture
def run_on_host(host: Host, name: str) -> Callable[[str], str]:
    """Run a program whose host backend is the one under test, and return what it prints.

    It can use `name`, and what `_PRELUDE` defines.
    """

    def run(source: str) -> str:
        program = f"{_PRELUDE}name = {name!r}\n{textwrap.dedent(source)}"
        settings = {"HAL_HOST_BACKEND": host.name, "PYTHONPATH": os.pathsep.join(sys.path)}
        result = subprocess.run(
            [sys.executable, "-P", "-c", program],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=_PROGRAM_SECONDS,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run

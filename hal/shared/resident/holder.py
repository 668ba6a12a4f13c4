"""The holder: a process that keeps a bundle's memory on a device, and ends with the bundle."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from hal import errors
from hal.config import Choice
from hal.errors import HalError
from hal.plugin import blocked_call
from hal.plugin.discovery import adopt_host, describe_host
from hal.shared.resident.placement import Claim, Placement
from hal.shared.resident.supply import Supply

# It forks first, so that it is nobody's child and its publisher has no zombie to reap.
_PROGRAM = """\
import os, sys
if os.fork():
    os._exit(0)
_, order, *sys.path[:] = sys.argv
from hal.shared.resident.holder import main
main(order)
"""
_REPORT = "plughal holder: "
_LOOK_SECONDS = 0.2


@contextlib.contextmanager
def starting(name: str, placement: Placement, persist: bool) -> Iterator[int]:
    """Start one, and give its id once it has the memory. It stays for the block, at least."""
    order = json.dumps([describe_host(), name, persist, placement])
    paths = [entry for entry in sys.path if isinstance(entry, str)]
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, order, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
    except OSError as error:
        raise HalError(
            f"Could not start a process to hold bundle {name!r}: {error}.{blocked_call(error)}"
        ) from error
    assert process.stdin is not None
    assert process.stdout is not None
    with process:
        try:
            yield _await_report(name, iter(process.stdout))
        finally:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"!")  # since a forked child may keep the pipe open


def _await_report(name: str, lines: Iterator[bytes]) -> int:
    last = "nothing"
    for line in lines:
        last, is_report, report = line.decode(errors="replace").strip().partition(_REPORT)
        if is_report:
            kind, content = json.loads(report)
            if kind is not None:
                raise getattr(errors, kind, HalError)(f"Bundle {name!r} cannot be held: {content}")
            return int(content)
    raise errors.DeviceLostError(
        f"The process that was to hold bundle {name!r} has ended. It last printed: {last}"
    )


def main(order: str) -> None:
    host, name, persist, fields = json.loads(order)
    adopt_host(host)
    placement = Placement(*fields)
    kept: list[object] = []
    try:
        supply = _allocate(placement, kept) if placement.is_mortal else Supply.find(placement, name)
    except HalError as error:
        _report(type(error).__name__, str(error))
        return
    if supply is None or supply.desk is None:  # its publisher has gone
        return
    _report(None, os.getpid())
    os.read(0, 1)
    claim = Claim(name, placement.id)
    while (persist and _may_hold(claim)) or not supply.desk.close_if_idle():
        time.sleep(_LOOK_SECONDS)
    supply.desk.close()
    os._exit(0)  # the driver takes the memory back


def _allocate(placement: Placement, kept: list[object]) -> Supply:
    from hal.device.selection import choose

    backend, _, index = placement.device.rpartition(":")
    hooks, info = choose(Choice(backend, int(index), "a bundle's publisher"))
    hooks.open(info)
    memories = [hooks.hal_alloc(size, "device", True) for size in placement.sizes]
    kept += hooks, memories
    return Supply(placement.id, list(map(hooks.hal_export, memories)))


def _report(kind: str | None, content: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{_REPORT}{json.dumps([kind, content])}\n".encode())
    for number in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)


def _may_hold(claim: Claim) -> bool:
    try:
        return claim.holds()
    except HalError:  # a passing failure must not cost the bundle
        return True

"""Whether a service is alive, which is told without its help while it is busy."""

import contextlib
import math
import time
from concurrent.futures import Future
from typing import Any

from hal.errors import CallTimeoutError
from hal.ipc.client.driver import Driver
from hal.ipc.client.team import Team
from hal.ipc.wire import dials
from hal.ipc.wire.signals import PROBE

_LOOK_SECONDS = 0.005


def ping(team: Team, timeout: float) -> float:
    start, probes = time.monotonic(), list[Future[Any]]()
    try:
        _await_life(team, probes, start, timeout)
    finally:
        if probes:
            probes[0].cancel()
    return time.monotonic() - start


def _await_life(team: Team, probes: list[Future[Any]], start: float, timeout: float) -> None:
    dispatcher = team.dispatcher
    while not any(map(_is_at_work, dispatcher.drivers)):
        if not probes:
            probes.append(dispatcher.submit_to(None, PROBE, (), {}, math.inf))
        with contextlib.suppress(TimeoutError):
            probes[0].result(_LOOK_SECONDS)
            return
        if time.monotonic() - start > timeout:
            subject = "The server" if team.pid is None else f"Process {team.pid}"
            raise CallTimeoutError(
                f"{subject} showed no life in {timeout:g} s. It may be stopped, starting, or gone."
            )


def _is_at_work(driver: Driver) -> bool:
    """Is its process running a method, and neither dead nor stopped?"""
    gauge, board = driver.gauge, driver.board
    if driver.refusal is not None or not (gauge.get(dials.IS_READY) and gauge.get(dials.TICKING)):
        return False
    if board.export is None and not board.has_poster():
        return False
    if not board.shares_process_ids():
        return not board.has_left(int(gauge.get(dials.BADGE)))
    try:
        with open(f"/proc/{gauge.get(dials.PID):.0f}/stat", "rb") as status:
            return status.read().rpartition(b")")[2].split()[0] not in b"TtXZ"
    except OSError:
        return False

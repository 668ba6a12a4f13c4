"""What a supervisor does to its driver. None of it runs on a thread that Ctrl-C can stop.

One thread at a time may read a link's replies, and that thread is said to have the *turn*.
"""

import contextlib
import functools
from collections.abc import Callable
from threading import get_ident
from time import monotonic

from hal._futures import Completer
from hal.errors import HalError
from hal.ipc.client.driver import Driver
from hal.ipc.client.state import Call, Calls
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.wire.link import failed
from hal.ipc.wire.signals import CALLS_AHEAD, PING

#: How long the supervisor stands back for a thread that may read its futures' replies itself.
#: Having other threads hand a reply on takes ten times as long as a small call does.
REST_SECONDS = 0.001


def connect(driver: Driver, link: ReferenceLink) -> None:
    link.on_new_slot = link.ledger.on_news = functools.partial(driver.wake.put, None)
    with driver.lock:
        driver.link, driver.known, driver.fault = link, link.ledger.known, None
        driver.heard_at = monotonic()


def survey(driver: Driver, streams_count: bool = False) -> tuple[bool, bool]:
    """Say whether there are calls to see to, and whether anybody awaits one."""
    with driver.lock:
        driver.publish()  # which Ctrl-C may have kept a caller from
        driver.gauge.beat()
        return driver.calls.is_busy(), driver.calls.is_awaited(streams_count)


def may_sleep(driver: Driver) -> bool:
    """Say whether there is nothing to see to, or soon to be. If so, a call will wake it."""
    with driver.lock:
        is_lively, driver.is_lively = driver.is_lively, False
        driver.is_next = False
        driver.is_asleep = not (is_lively or driver.calls.is_busy())
        return driver.is_asleep


def take_turn(driver: Driver, insists: bool) -> float:
    """Return 0 if it has the turn now, and otherwise how long to wait before it asks again."""
    with driver.lock:
        is_lively, driver.is_lively = driver.is_lively, False
        is_needed = insists or bool(driver.calls.watched) or not driver.callers_may_read()
        driver.is_asleep = driver.insists = False
        if is_lively and not is_needed and driver.refusal is None:
            return REST_SECONDS
        driver.is_asleep, driver.is_next, driver.insists = True, True, insists
        if driver.reader != 0:
            return driver.slice
        driver.reader, driver.is_asleep, driver.insists = get_ident(), False, False
    driver.deliver()  # what an interrupted thread left
    return 0


def give_turn_back(driver: Driver) -> None:
    driver.reader = 0


def ping_if_idle(driver: Driver, sheds_unless_after: int | None = None) -> None:
    """Carry the ledger's news, or give back both sides' slots if none was used since then."""
    with driver.lock:
        link = driver.link
        if link is None or driver.calls.is_busy():
            return
        if sheds_unless_after == link.sequence:
            link.shed_slots()
        elif sheds_unless_after is not None:
            return
        driver.send_aside(PING)


def nudge(driver: Driver) -> None:
    with driver.lock:
        driver.nudge()


def disconnect(driver: Driver) -> list[Call]:
    """With the turn, give up the link. Return the calls that had begun and have no reply.

    What the peer had answered is delivered, and what it had not begun is queued again.
    """
    with driver.lock:
        link, driver.link, driver.known = driver.link, None, ()
    assert link is not None
    with contextlib.suppress(HalError):
        while driver.calls.in_flight and (reply := link.receive(0)) is not None:
            driver.take_reply(reply)
    with driver.lock:
        driver.calls.forget_peer()
        begun = driver.recall_unstarted(list(driver.calls.in_flight.values()))
        for call in begun:
            call.slot.envelope.note_giving_up()
    driver.deliver()
    return begun


def fail(driver: Driver, calls: list[Call], make_error: Callable[[Call], BaseException]) -> None:
    with driver.lock:
        for call in calls:
            if call.driver is driver:
                driver.calls.fail(call, failed(make_error(call)))
        driver.publish()
    driver.deliver()


def queued(driver: Driver) -> list[Call]:
    with driver.lock:
        return list(driver.calls.queued)


def disown(driver: Driver, refusal: Callable[[], HalError]) -> None:
    """In a forked child, which lacks the threads that had the turn and awaited the calls."""
    driver.refusal, driver.is_inherited = refusal, True
    driver.link, driver.known, driver.reader = None, (), 0
    driver.calls, driver.completer = Calls(CALLS_AHEAD), Completer()

"""A call on the serving side, from its ticket to its reply, on whichever thread does the work."""

import contextlib
import traceback
from time import monotonic
from typing import Any

from hal._native import Lock, Packed
from hal.errors import HalError
from hal.ipc.references.leaves import packers
from hal.ipc.server.cancelling import current
from hal.ipc.wire.board import Board
from hal.ipc.wire.dials import OTHER, RUNNING, STREAMS, UNCOUNTED
from hal.ipc.wire.exceptions import describe_exception
from hal.ipc.wire.gauge import Gauge
from hal.ipc.wire.link import Link, Received
from hal.ipc.wire.signals import ERROR, FAILED, RESULT, WITHDRAWN
from hal.ipc.wire.slots import OutSlot
from hal.tree.messages import pack

#: How often a method that keeps asking learns whether its client has died.
_DEATH_SECONDS = 0.01


class Replier:
    """What the jobs of one link share."""

    def __init__(self, link: Link, stops_on_ctrl_c: bool, allow_pickle: bool) -> None:
        self.link = link
        self.allow_pickle, self.packer = allow_pickle, packers[allow_pickle]
        #: Is a KeyboardInterrupt meant for this process, or merely what a method raised?
        self.stops_on_ctrl_c = stops_on_ctrl_c
        #: Guards the link's sending side, `unanswered`, and the link's streams.
        self.lock: Any = Lock()
        #: By number, the jobs that outlast the reading of their requests.
        self.unanswered: dict[int, Job] = {}
        self.is_closed = False
        #: A worker has neither until it has been told what to make.
        self.board: Board | None = None
        self.gauge: Gauge | None = None
        self._has_died, self._next_look = False, 0.0

    def has_lost(self, badge: int) -> bool:
        """Nobody reads the link while a method runs, so a death shows first on the board."""
        if badge and self.board is not None and (now := monotonic()) >= self._next_look:
            self._next_look = now + _DEATH_SECONDS
            self._has_died = self._has_died or self.board.has_left(badge)
        return self._has_died


class Job:
    def __init__(self, replier: Replier, request: Received) -> None:
        self.replier, self.request = replier, request
        #: A call has both, though its envelope only until its reply.
        self.envelope: Any = request.envelope
        self._gauge: Any = replier.gauge
        #: Its reply, once that is known. A few words go in its place if it cannot be written.
        self.kind, self.tag, self.words = RESULT, b"", ""
        self.packed: Packed | None = None
        #: Would an error now come from carrying the call, and not from the user's code?
        self.is_own = True
        #: How many parts of a stream have been sent.
        self.parts = 0
        #: For the statistics: its method's row, the count that it is in, and its time so far.
        self.row, self._count, self._seconds = OTHER, 0, 0.0
        self._since, self._clock = 0.0, -1
        self._is_cancelled = False

    # Running

    def claim(self) -> bool:
        """Take the ticket, unless the link has. If the client has, the reply will say so."""
        envelope = self.envelope
        if envelope is not None and self.request.since == 0:
            if not envelope.take_ticket():
                self.withdraw()
                return False
            self.request.since = monotonic()
            envelope.note_start(self.request.since)
        return True

    def begin(self, row: int, since: float) -> None:
        self.row, self._count = row, RUNNING
        self._gauge.add(RUNNING, 1)
        self.resume(since, False)

    def resume(self, since: float, is_gentle: bool) -> None:
        self._since, self._clock = since, self._gauge.start_clock(self.row, since, is_gentle)
        self.envelope.note_start(since)
        current.set(self)

    def rest(self) -> float:
        """Stop its clock, and return the time."""
        now = monotonic()
        if self._since != 0:
            self._gauge.stop_clock(self._clock)
            self._seconds += now - self._since
            self._since, self._clock = 0.0, -1
        return now

    def turn_gentle(self) -> None:
        """It goes on as a coroutine, which can be cancelled."""
        self._gauge.stop_clock(self._clock)
        self._clock = self._gauge.start_clock(self.row, self._since, True)
        self.envelope.note_gentle(True)

    def turn_stream(self) -> None:
        self.rest()
        self.envelope.note_start(0)
        self._gauge.add(STREAMS, 1)
        self._gauge.add(RUNNING, -1)
        self._count = STREAMS

    def defer(self) -> None:
        """Its reply will come later, or from another thread."""
        with self.replier.lock:
            self.replier.unanswered[self.request.number] = self

    def is_dropped(self) -> bool:
        envelope = self.envelope
        if envelope is not None and (self.replier.is_closed or envelope.is_given_up):
            self._is_cancelled = True
        return self._is_cancelled

    def is_cancelled(self) -> bool:
        envelope = self.envelope
        if envelope is not None and self.replier.has_lost(envelope.badge):
            self._is_cancelled = True
        return self.is_dropped()

    # What the reply will be

    def take(self, result: Any) -> None:
        self.is_own = False
        packed = self.replier.packer.pack(result, "result", ())
        self.is_own = True
        if packed.references is not None:
            packed.references.hand_over(is_loan=False)
        self.packed = packed

    def fail(self, error: BaseException) -> None:
        """Raises it again if it is meant for the process."""
        is_ctrl_c = isinstance(error, KeyboardInterrupt) and self.replier.stops_on_ctrl_c
        if is_ctrl_c or isinstance(error, SystemExit):
            raise error
        self.kind, self.packed = ERROR, None
        self.words = traceback.format_exception_only(error)[0].strip()
        with contextlib.suppress(Exception):
            report = describe_exception(error, self.is_own, self.replier.allow_pickle)
            self.packed = pack(report, "error")

    def fail_like(self, other: "Job") -> None:
        self.kind, self.packed, self.words = other.kind, other.packed, other.words

    def withdraw(self) -> None:
        self.kind, self.packed = WITHDRAWN, None
        if self._count == 0:
            self.row = UNCOUNTED

    # Replying

    def let_go(self) -> None:
        """Drop the arguments, and give their tensors back."""
        request = self.request
        give_back = request.give_back
        request.tree = request.give_back = None
        if give_back is not None:
            try:
                give_back()
            except Exception as error:
                if self.kind != WITHDRAWN:  # which has no use for a tensor's failure
                    self.is_own = True
                    self.fail(error)

    def reply(self) -> None:
        """Raises ClosedError only for the link: a method's own is sent as a reply."""
        replier, request = self.replier, self.request
        link = replier.link
        # Freeing the arguments can wait until after the reply, unless that reports on them.
        is_reported = request.give_back is not None or link.has_leases()
        if is_reported:
            self.let_go()
        with replier.lock:
            slot = self._write()
            if is_reported:
                self.packed = None  # it may have the arguments in it
            self._end()
            if slot is not None:
                link.send(self.kind, request.number, self.tag, slot)
            else:
                kind = WITHDRAWN if self.kind == WITHDRAWN else FAILED
                link.send_bare(kind, request.number, self.words)
        request.tree = self.packed = None

    def reply_if_heard(self) -> None:
        """For a job that was deferred. Whoever reads the link will find if the client has gone."""
        try:
            self.reply()
        except HalError:
            pass

    def _write(self) -> OutSlot | None:
        packed = self.packed
        if packed is None:
            return None
        try:
            return self.replier.link.write(packed, packed.references, ())
        except Exception as error:
            if self.kind != RESULT:
                return None
            self.is_own = True
            self.fail(error)
        return self._write()

    def _end(self) -> None:
        """Before the reply is sent, so that its reader finds the call counted."""
        gauge, unanswered = self._gauge, self.replier.unanswered
        if unanswered:
            unanswered.pop(self.request.number, None)
            self.is_dropped()  # for a thread that the method has left behind
        self.envelope = self.request.envelope = None
        if gauge is not None and self.row != UNCOUNTED:
            self.rest()
            is_cut_short = self.kind == WITHDRAWN and self._count == RUNNING
            gauge.count(self.row, self._seconds, self.kind == ERROR or is_cut_short)
            if self._count != 0:
                gauge.add(self._count, -1)

"""The rules of the specification's chapter on synchronization, and of its memory model.

Nothing is ordered unless a barrier, a semaphore or the host orders it, even on one queue. Every
operation gets a number. What has happened before some point is a `Past`: for each kind of fact, the
last number up to which it holds.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

#: VkPipelineStageFlagBits.
INDIRECT, COMPUTE, TRANSFER, HOST, ALL_COMMANDS = 0x2, 0x800, 0x1000, 0x4000, 0x10000
#: VkAccessFlagBits.
INDIRECT_READ, UNIFORM_READ, SHADER_READ, SHADER_WRITE = 0x1, 0x8, 0x20, 0x40
TRANSFER_READ, TRANSFER_WRITE, HOST_READ, HOST_WRITE = 0x800, 0x1000, 0x2000, 0x4000

_WRITES = {COMPUTE: SHADER_WRITE, TRANSFER: TRANSFER_WRITE, HOST: HOST_WRITE}
_ACCESSES = {
    INDIRECT: (INDIRECT_READ,),
    COMPUTE: (UNIFORM_READ, SHADER_READ, SHADER_WRITE),
    TRANSFER: (TRANSFER_READ, TRANSFER_WRITE),
}
_NAMES = {INDIRECT: "indirect", COMPUTE: "shader", TRANSFER: "transfer", HOST: "host"}


class Past(dict):
    """Its keys are ("signalled", queue), and (fact, queue, stage) for these facts.

    "done": the accesses are over. "available": the writes are in the device's domain. HOST_READ and
    HOST_WRITE: they have been made visible to that access of the host's.
    """

    def add(self, other):
        for key, number in other.items():
            if number > self.get(key, 0):
                self[key] = number

    def has(self, fact, access):
        return self.get((fact, access.queue, access.stage), 0) >= access.number


@dataclass
class Access:
    buffer: object
    start: int
    stop: int
    stage: int
    kind: int
    #: None for the host.
    queue: int | None
    number: int
    #: For a write to memory that is not coherent: has it been flushed, or invalidated, since?
    is_synced: bool = False

    @property
    def is_write(self):
        return self.kind == _WRITES.get(self.stage)

    def __str__(self):
        where = "" if self.queue is None else f" on queue {self.queue}"
        verb = "write" if self.is_write else "read"
        return f"{_NAMES[self.stage]} {verb} of {self.start}:{self.stop}{where}"


class _Queue:
    def __init__(self):
        #: What comes before later commands in a stage, and what each of their accesses can see.
        self.before, self.visible = defaultdict(Past), defaultdict(Past)
        #: What comes before its next signal, besides its own commands.
        self.reached = Past()


def _stages(mask):
    return [stage for stage in _ACCESSES if mask & (stage | ALL_COMMANDS)]


class Order:
    """It collects `faults`, since the core may swallow an exception."""

    def __init__(self, is_coherent):
        self._is_coherent = is_coherent
        self.faults = []
        #: How many conflicting pairs were checked, with the "host", "along" or "across" queues.
        self.pairs = Counter()
        #: How often a semaphore was signalled by another queue than the time before.
        self.moved_semaphores = 0
        #: How many of the host's waits were the first to tell it of another queue's progress.
        self.inferences = 0
        self._number = 0
        self._host, self._queues = Past(), defaultdict(_Queue)
        self._accesses = defaultdict(list)
        #: Each semaphore's signals in order, as (value, queue, number, past).
        self._signals = defaultdict(list)
        #: For each object, the last submission to each queue that uses it.
        self._uses = defaultdict(dict)

    def _next(self):
        self._number += 1
        return self._number

    def begin_submission(self, queue, waits):
        """A submission follows all that the host has seen, and makes it visible to the device."""
        self._precede(queue, self._host, ALL_COMMANDS)
        for semaphore, value, mask in waits:
            if (signal := self._signal_of(semaphore, value)) is not None:
                self._precede(queue, signal[3], mask)

    def _precede(self, queue, past, mask):
        state = self._queues[queue]
        state.reached.add(past)
        for stage in _stages(mask | COMPUTE * bool(mask & INDIRECT)):
            state.before[stage].add(past)
        for stage in _stages(mask):
            for kind in _ACCESSES[stage]:
                state.visible[stage, kind].add(past)

    def barrier(self, queue, source, target, memory):
        """`memory` has the two access masks of each memory barrier."""
        state, number, past = self._queues[queue], self._next(), Past()
        # An execution dependency takes in logically earlier and later stages. An access does not.
        for stage in _stages(source | INDIRECT * bool(source & COMPUTE)):
            past.add(state.before[stage] | {("done", queue, stage): number})
        for written, _ in memory:
            for stage in _stages(source):
                if written & _WRITES.get(stage, 0):
                    past["available", queue, stage] = number
        for stage in _stages(target | COMPUTE * bool(target & INDIRECT)):
            state.before[stage].add(past)
        for _, seen in memory:
            for stage in _stages(target):
                for kind in _ACCESSES[stage]:
                    if seen & kind:
                        state.visible[stage, kind].add(past)
            for kind in (HOST_READ, HOST_WRITE):
                if target & HOST and seen & kind:
                    flushed = {(kind, *k[1:]): n for k, n in past.items() if k[0] == "available"}
                    state.reached.add(flushed)

    def command(self, queue, accesses):
        """Each access is a buffer, a start, a stop, a stage and a kind."""
        state, number = self._queues[queue], self._next()
        accesses = [Access(*each, queue, number) for each in accesses]
        for access in accesses:
            visible = state.visible[access.stage, access.kind]
            for earlier in self._conflicts(access):
                if earlier.queue is None:  # the submission orders it
                    if earlier.is_write and not (self._is_coherent or earlier.is_synced):
                        self._fault("not flushed", earlier, access)
                elif not state.before[access.stage].has("done", earlier):
                    self._fault("not ordered", earlier, access)
                elif earlier.is_write and not visible.has("available", earlier):
                    self._fault("not visible", earlier, access)
        for access in accesses:
            self._note(access)

    def end_submission(self, queue, signals, objects):
        """A signal follows all that was submitted to its queue before, and makes it available."""
        state, number = self._queues[queue], self._next()
        past = Past(state.reached)
        for stage in _ACCESSES:
            past["done", queue, stage] = past["available", queue, stage] = number
        past["signalled", queue] = number
        for semaphore, value in signals:
            if earlier := self._signals[semaphore]:
                last, other, when, _ = earlier[-1]
                self.moved_semaphores += other != queue
                if value <= last or past.get(("signalled", other), 0) < when:
                    self.faults.append(f"signals out of order: {value} may not follow {last}")
            earlier.append((value, queue, number, past))
        for each in objects:
            self._uses[each][queue] = number

    def is_submitted(self, semaphore, value):
        return not value or any(each[0] >= value for each in self._signals[semaphore])

    def has_seen(self, semaphore, value):
        """Does it follow from the host's earlier waits that the semaphore has this value?"""
        signal = self._signal_of(semaphore, value)
        return signal is None or self._host.get(("signalled", signal[1]), 0) >= signal[2]

    def host_wait(self, semaphore, value):
        if (signal := self._signal_of(semaphore, value)) is not None:
            _, queue, _, past = signal
            news = [key for key, number in past.items() if number > self._host.get(key, 0)]
            self.inferences += any(key[0] == "signalled" and key[1] != queue for key in news)
            self._host.add(past)

    def wait_for_idle(self):
        for signals in filter(None, self._signals.values()):
            self._host.add(signals[-1][3])

    def host_access(self, buffer, start, stop, is_write):
        kind = HOST_WRITE if is_write else HOST_READ
        access = Access(buffer, start, stop, HOST, kind, None, self._next())
        for earlier in self._conflicts(access):
            if earlier.queue is None:
                continue
            if not self._host.has("done", earlier):
                self._fault("not ordered", earlier, access)
            elif earlier.is_write and not self._host.has(kind, earlier):
                self._fault("not visible", earlier, access)
            elif earlier.is_write and not (is_write or self._is_coherent or earlier.is_synced):
                self._fault("not invalidated", earlier, access)
        self._note(access)

    def sync(self, buffer, start, stop, is_flush):
        """Flush the host's writes to a range, or invalidate it to show the device's."""
        for each in self._accesses[buffer]:
            if start <= each.start and each.stop <= stop:
                is_shown = each.queue is None if is_flush else self._host.has(HOST_READ, each)
                each.is_synced |= is_shown

    def check_idle(self, thing, action):
        uses = self._uses[thing].items()
        if any(self._host.get(("signalled", queue), 0) < number for queue, number in uses):
            self.faults.append(f"still pending: {action}")

    def forget(self, thing):
        """The driver may give its handle to another object."""
        for table in (self._uses, self._accesses, self._signals):
            table.pop(thing, None)

    def _signal_of(self, semaphore, value):
        """The first that satisfies a wait, which is all that the wait can count on."""
        found = next((each for each in self._signals[semaphore] if each[0] >= value), None)
        if value and found is None:
            self.faults.append(f"never signalled: a wait for {value} may hang")
        return found if value else None

    def _conflicts(self, access):
        for earlier in self._accesses[access.buffer]:
            overlaps = earlier.start < access.stop and access.start < earlier.stop
            if overlaps and (earlier.is_write or access.is_write):
                queues = earlier.queue, access.queue
                self.pairs[
                    "host" if None in queues else "along" if len(set(queues)) == 1 else "across"
                ] += 1
                yield earlier

    def _note(self, access):
        """A write stands for the earlier accesses to its bytes, which it was checked against."""
        kept = []
        for each in self._accesses[access.buffer]:
            is_hit = each.start < access.stop and access.start < each.stop
            if not (access.is_write and is_hit and each.number < access.number):
                kept.append(each)
                continue
            for start, stop in ((each.start, access.start), (access.stop, each.stop)):
                if start < stop:
                    kept.append(Access(**vars(each) | {"start": start, "stop": stop}))
        self._accesses[access.buffer] = [*kept, access]

    def _fault(self, problem, earlier, later):
        self.faults.append(f"{problem}: {earlier}, then {later}")

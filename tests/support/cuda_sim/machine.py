"""What the stand-ins share: the GPUs, their handles, and streams that run as late as they may."""

import functools
import itertools
import os
import random
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from support.cuda_sim.memory import AddressSpace

INVALID_VALUE, OUT_OF_MEMORY, INITIALIZATION, INVALID_DEVICE = 1, 2, 3, 101
NOT_READY, ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 600, 700, 900, 901
INVALID_HANDLE = 400
MOST_SHARED_BYTES = 227 << 10
CONTEXT = 0xC000
RELAXED, LEGACY = 2, 1


class ViolationError(AssertionError):
    pass


class StatusError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__(f"simulated error {status}")


@dataclass(eq=False)
class Work:
    action: object = None
    #: Another stream and a number of its commands, or a function that says whether it may start.
    after: object = None
    #: The allocations and modules that must outlive it.
    uses: tuple = ()


@dataclass(eq=False)
class Stream:
    gpu: int
    queue: deque = field(default_factory=deque)
    done: int = 0
    #: While it is being captured: its work, the mode, the thread, and whether that went wrong.
    captured: list | None = None
    mode: int = RELAXED
    thread: int = 0
    is_invalidated: bool = False

    @property
    def queued(self):
        return self.done + len(self.queue)


class _Thread(threading.local):
    gpu = None
    #: The address and size of each tensor in its next launch, if they are known.
    tensors = None


class Machine:
    def __init__(self, seed):
        self.gpu_count, self.capacity = 2, 2 << 30
        self.driver_version = self.build_version = 13000
        self.architecture = 90
        self.can_register_read_only = self.can_access_peers = True
        #: While it is set, no GPU does any work.
        self.is_stalled = False
        self.violations, self.calls = [], []
        self.lock, self.thread, self.random = threading.RLock(), _Thread(), random.Random(seed)
        self.memory = AddressSpace(self)
        self.handles, self.contexts, self.peers, self.poisoned = {}, set(), set(), {}
        self.legacy = {gpu: Stream(gpu) for gpu in range(self.gpu_count)}
        self.busy, self._written_off = {}, []
        self._numbers = itertools.count(0x1000, 0x10)
        self._injected, self._started_in = {}, None

    # For tests

    def fail_next(self, function, status, times=1):
        self._injected.setdefault(function, []).extend([status] * times)

    def stop_failing(self):
        self._injected.clear()

    def finish(self):
        with self.lock:
            self.advance({stream: stream.queued for stream in self.busy})

    def poison(self, gpu, status=ILLEGAL_ADDRESS):
        """Every later call on that context fails, and its queued work never runs."""
        with self.lock:
            self.poisoned.setdefault(gpu, status)

    def leaks(self):
        with self.lock:
            owned = [*self.handles.values(), *self.memory.regions()]
            known = set(map(id, self._written_off))
            return [x for x in owned if x.gpu not in self.poisoned and id(x) not in known]

    def write_off(self):
        """Return what has leaked since the last time, and stop counting it as a leak."""
        self._written_off += (leaks := self.leaks())
        return [each for each in leaks if not hasattr(each, "module")]  # which counts for it

    # For the stand-ins

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise ViolationError(rule)

    def enter(self, name, needs_context):
        self.calls.append(name)
        if self._injected.get(name):
            raise StatusError(self._injected[name].pop(0))
        if needs_context:
            self.start()
            gpu = self.thread.gpu
            self.require(gpu is not None, f"{name} with no current context would make one on GPU 0")
            if gpu in self.poisoned:
                raise StatusError(self.poisoned[gpu])

    def start(self):
        self._started_in = self._started_in or os.getpid()
        if self._started_in != os.getpid():
            raise StatusError(INITIALIZATION)

    def add(self, thing):
        self.handles[handle := next(self._numbers)] = thing
        return handle

    def get(self, handle, kind, remove=False, is_local=True):
        thing = self.handles.get(handle)
        self.require(isinstance(thing, kind), f"{handle:#x} is not a live {kind.__name__}")
        self.require(
            not is_local or thing.gpu == self.thread.gpu,
            f"a {kind.__name__} of GPU {thing.gpu} is used while {self.thread.gpu} is current",
        )
        if remove:
            del self.handles[handle]
        return thing

    def stream(self, handle):
        return self.legacy[self.thread.gpu] if handle == LEGACY else self.get(handle, Stream)

    def check_unused(self, thing, verb):
        queued = (work for stream in self.busy for work in stream.queue)
        self.require(not any(thing in work.uses for work in queued), f"{verb} under queued work")

    def unsafe_call(self, always=False):
        """Outside the relaxed mode, a call that cannot be captured ruins a capture."""
        for stream in self.handles.values():
            if isinstance(stream, Stream) and stream.captured is not None:
                is_own = stream.thread == threading.get_ident()
                if stream.gpu == self.thread.gpu if always else stream.mode < 1 + is_own:
                    stream.is_invalidated = True
                    raise StatusError(CAPTURE_UNSUPPORTED)

    def submit(self, stream, work):
        if stream.captured is None:
            stream.queue.append(work)
            self.busy[stream] = None
        elif stream.is_invalidated:
            raise StatusError(CAPTURE_INVALIDATED)
        else:
            stream.captured.append(work)

    def advance(self, targets):
        """Run what the targets need and no more, in an order of its own. Say if they are met."""
        needed, unseen = {}, list(targets.items())
        while unseen:
            stream, count = unseen.pop()
            seen = max(needed.get(stream, 0), stream.done)
            if count > seen:
                needed[stream] = count
                for work in itertools.islice(stream.queue, seen - stream.done, count - stream.done):
                    if isinstance(work.after, tuple):
                        unseen.append(work.after)
        while not self.is_stalled and (
            ready := [s for s, count in needed.items() if s.done < count and self._may_start(s)]
        ):
            stream = self.random.choice(ready)
            while stream.done < needed[stream] and self._may_start(stream):
                self._step(stream)
                if self.random.random() < 0.25:
                    break
        return all(stream.done >= count for stream, count in targets.items())

    def drift(self):
        """Now and then, some stream that nothing is waiting for gets ahead."""
        if self.busy and self.random.random() < 0.05:
            stream = self.random.choice(list(self.busy))
            self.advance({stream: self.random.randint(stream.done, stream.queued)})

    def block_until(self, condition):
        while not condition():
            self.lock.release()
            try:
                time.sleep(0.001)
            finally:
                self.lock.acquire()

    def _may_start(self, stream):
        after = stream.queue[0].after
        if isinstance(after, tuple):
            return after[0].done >= after[1]
        return after is None or after()

    def _step(self, stream):
        work = stream.queue[0]
        if work.action is not None and stream.gpu not in self.poisoned:
            try:
                work.action()
            except StatusError as error:
                self.poison(stream.gpu, error.status)
        stream.queue.popleft()
        stream.done += 1
        if not stream.queue:
            del self.busy[stream]


class StandIn:
    """A module of flat functions. Whatever it lacks is a violation to ask for."""

    def __init__(self, machine):
        self._machine = machine

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self._machine.require(False, f"{name} is not modelled")


def flat(method=None, *, needs_context=True):
    if method is None:
        return functools.partial(flat, needs_context=needs_context)

    @functools.wraps(method)
    def call(self, *arguments):
        machine = self._machine
        for each in arguments:
            if type(each) is int and not -(1 << 63) <= each < 1 << 64:
                raise OverflowError("Python int too large to convert to C long")
        with machine.lock:
            try:
                machine.enter(method.__name__, needs_context)
                return method(self, *arguments)
            except StatusError as error:
                if method.__name__ == "eventQuery":  # CuPy returns this one's status
                    return error.status
                raise self._error(error.status) from None

    return call

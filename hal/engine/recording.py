"""Recording a run of commands once, to replay it with one call."""

import enum
from typing import Any

from hal.engine.backlog import position
from hal.engine.blocks import Block, Span, joined
from hal.engine.memory import Engine
from hal.engine.queue import Command, Queue, inputs_of, issue
from hal.engine.timeline import Timeline
from hal.errors import ClosedError


class State(enum.StrEnum):
    NEW = enum.auto()
    OPEN = enum.auto()
    READY = enum.auto()
    FAILED = enum.auto()
    FREED = enum.auto()


class Recording:
    """The commands that were submitted to a queue between `begin` and `end`."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.state = State.NEW
        #: Once it is ready: its commands, and all of them as one if the backend can replay.
        self.plan: tuple[list[Command], Command | None] | None = None

    def begin(self) -> None:
        timeline = self.queue.timeline
        commands: list[Command] = []
        try:
            with self.queue.engine.lock:
                self._check_may_begin()
                self.state, timeline.captured = State.OPEN, commands
        except BaseException:
            if timeline.captured is commands:  # it was interrupted as the lock was released
                self.state, timeline.captured = State.FAILED, None
            raise

    def end(self, is_whole: bool) -> None:
        engine, timeline = self.queue.engine, self.queue.timeline
        with engine.lock:
            commands, timeline.captured = timeline.captured or [], None
            self.state = State.FAILED
            if is_whole:
                engine.check_open()
                is_native = commands and "hal_capture" in engine.hooks.present
                self.plan = commands, _record(engine, commands) if is_native else None
                self.state = State.READY

    def replay(self, queue: Queue) -> None:
        if (plan := self.plan) is None:
            if self.state is State.FREED:
                raise ClosedError("The capture has been freed.")
            raise RuntimeError("A capture can be replayed once its `with` block has ended well.")
        commands, whole = plan
        if whole is not None and queue.timeline.captured is None:
            queue.submit(*whole)
            return
        queue.engine.check_open()
        for command in commands:
            queue.submit(*command)

    def free(self) -> None:
        if self.state is State.READY:
            self.state, self.plan = State.FREED, None

    def _check_may_begin(self) -> None:
        self.queue.engine.check_open()
        if self.state is not State.NEW:
            raise RuntimeError("A capture is made once. Call stream.capture() for another.")
        if self.queue.timeline.captured is not None:
            raise RuntimeError("The stream is being captured already. Use another stream.")
        if position.timeline is self.queue.timeline:
            raise RuntimeError("A callback cannot capture its own stream. Use another stream.")


class _Keeper:
    """Has a backend's recording, and the commands that keep its tensors and kernels alive."""

    def __init__(self, engine: Engine, recording: Any, commands: list[Command]) -> None:
        self._engine, self._handle, self._commands = engine, engine.own(recording), commands

    def __del__(self) -> None:
        self._engine.retire(self._handle)


def _record(engine: Engine, commands: list[Command]) -> Command:
    """Have the backend record the commands, and return one command that stands for them all."""
    # The barriers inside a recording depend on nothing outside it, so each block has a stand-in.
    stand_ins: dict[Block, Block] = {}
    inputs: list[Span] = []

    def inside(span: Span) -> Span:
        if (block := span.block) not in stand_ins:
            stand_ins[block] = Block(None, block.piece, block.nbytes)
        return Span(stand_ins[block], span.start, span.stop)

    def record(handle: Any) -> None:
        timeline = Timeline(engine.hooks, handle)
        for reads, writes, hook, arguments, _ in commands:
            # A barrier's tensors are only waited for.
            for span in inputs_of(hook, reads, writes) if hook else writes:
                parts = inside(span).block.unwritten(span.start, span.stop)
                inputs.extend(Span(span.block, *part) for part in parts)
            issue(timeline, [*map(inside, reads)], [*map(inside, writes)], hook, arguments)

    recording = engine.hooks.hal_capture(record)
    keeper = _Keeper(engine, recording, commands)
    outputs = [span for command in commands if command.hook for span in command.writes]
    return Command(joined(inputs), joined(outputs), "hal_replay", (recording,), keeper)

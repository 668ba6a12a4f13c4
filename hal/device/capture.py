"""Recording a run of commands once, to replay it with one call."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hal.device.backlog import position
from hal.device.commands import Command, inputs_of, issue, joined, submit
from hal.device.context import Block, Context, Span
from hal.device.history import History
from hal.device.lifetime import Handle
from hal.device.timeline import Timeline
from hal.errors import ClosedError

if TYPE_CHECKING:
    from hal.device.stream import Stream


class _Recording:
    """A backend's recording, with the commands that keep its tensors and kernels alive."""

    def __init__(self, context: Context, handle: Handle, commands: list[Command]) -> None:
        self._context, self._handle, self._commands = context, handle, commands

    def __del__(self) -> None:
        self._context.retire(self._handle)


class _Plan(NamedTuple):
    commands: list[Command]
    #: All of them as one command, if the backend can replay.
    whole: Command | None


class Capture:
    """Commands that were queued in a `with stream.capture()` block, and did not run.

    It keeps their tensors and kernels alive, even past `free`. A replay sees what the tensors hold
    at the time, and the sizes and scalars as they were captured.
    """

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._outer: Stream | None = None
        self._plan: _Plan | None = None
        self._state = "new"

    def __enter__(self) -> Self:
        context, timeline = self._stream._context, self._stream._timeline
        commands: list[Command] = []
        try:
            with context.lock:
                self._check_may_begin()
                self._state, timeline.captured = "open", commands
        except BaseException:
            if timeline.captured is commands:  # Ctrl-C came as the lock was released
                self._state, timeline.captured = "failed", None
            raise
        self._outer, context.caller.stream = context.caller.stream, self._stream
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        context, timeline = self._stream._context, self._stream._timeline
        context.caller.stream = self._outer
        with context.lock:
            commands, timeline.captured = timeline.captured or [], None
            self._state = "failed"
            if error_type is None:
                context.check_open()
                native = commands and "hal_capture" in context.hooks.present
                self._plan = _Plan(commands, _record(context, commands) if native else None)
                self._state = "ready"

    def replay(self, stream: "Stream | None" = None) -> None:
        """Queue the commands on `stream`, or else on the one that they were captured from."""
        own, plan = self._stream, self._plan
        context = own._context
        if stream is None and not (context.caller.stream or context.caller.timeline):
            timeline = own._timeline
        else:
            timeline = own._device._timeline_of(stream)
        if plan is None:
            if self._state == "freed":
                raise ClosedError("The capture has been freed.")
            raise RuntimeError("A capture can be replayed once its `with` block has ended well.")
        if plan.whole is not None and timeline.captured is None:
            submit(context, timeline, plan.whole)
            return
        context.check_open()
        for command in plan.commands:
            submit(context, timeline, command)

    def free(self) -> None:
        """Let go of its tensors and kernels. Replays that are already queued are not affected."""
        if self._state == "ready":
            self._state, self._plan = "freed", None

    def _check_may_begin(self) -> None:
        self._stream._context.check_open()
        timeline = self._stream._timeline
        if self._state != "new":
            raise RuntimeError("A capture is made once. Call stream.capture() for another.")
        if timeline.captured is not None:
            raise RuntimeError("The stream is being captured already. Use another stream.")
        if position.timeline is timeline:
            raise RuntimeError("A callback cannot capture its own stream. Use another stream.")

    def __repr__(self) -> str:
        state = self._state if self._plan is None else f"{len(self._plan.commands)} commands"
        return f"<hal.Capture on {self._stream._context.info.id}, {state}>"


def _record(context: Context, commands: list[Command]) -> Command:
    """Have the backend record the commands, and return one command that stands for them all."""
    pasts: dict[Block, History] = {}
    inputs: list[Span] = []

    def past_of(block: Block) -> History:
        return pasts.get(block) or pasts.setdefault(block, History(block.nbytes))

    def record(handle: Any) -> None:
        # The barriers inside a recording depend on nothing outside it.
        timeline = Timeline(context.hooks, handle)
        for reads, writes, hook, arguments, _ in commands:
            # A barrier's tensors are only waited for.
            for block, start, stop in inputs_of(hook, reads, writes) if hook else writes:
                inputs.extend((block, *part) for part in past_of(block).unwritten(start, stop))
            own_reads, own_writes = (
                [(past_of(block), start, stop) for block, start, stop in spans]
                for spans in (reads, writes)
            )
            issue(timeline, own_reads, own_writes, hook, arguments)

    recording = context.hooks.hal_capture(record)
    keeper = _Recording(context, context.own(recording), commands)
    outputs = [span for command in commands if command[2] for span in command[1]]
    return joined(inputs), joined(outputs), "hal_replay", (recording,), keeper

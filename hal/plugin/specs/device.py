# mypy: disable-error-code="empty-body"
"""The hooks of a device: its memory, its streams and its kernels."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.plugin.handles import (
    Binding,
    Bytes,
    DeviceInfo,
    Export,
    Items,
    Kind,
    Limits,
    Memory,
    Region,
)
from hal.plugin.marks import hookspec

if TYPE_CHECKING:
    from hal.plugin.programs import Program

#: The hooks of a set take each other's handles, so a backend implements all of a set or none.
SETS = (
    ("alloc", "free", "copy", "fill", "barrier", "stream", "drop", "record", "wait", "sync"),
    ("kernel", "launch"),
    ("capture", "replay"),
    ("flush", "invalidate"),
    ("stamp", "elapsed"),
    ("export", "import"),
    ("hand_over", "take_over"),
    ("export_event", "import_event"),
)
#: These come from the backend that has the first set, or from none: the core does without them.
OPTIONAL = (
    *("kernel", "launch", "dispatch", "copy_items", "capture", "replay", "stamp", "elapsed"),
    *("flush", "invalidate", "register", "layout", "borrow", "outside", "check"),
    *("native_memory", "native_stream", "borrow_stream"),
    *(
        "export",
        "import",
        "import_private",
        "hand_over",
        "take_over",
        "export_event",
        "import_event",
    ),
)


class DeviceSpecs:
    """Each open device has an instance of its backend, whose hooks these are.

    The core checks arguments first: ranges are in bounds, sizes are positive, handles are live.
    It calls the hooks from any thread, but one at a time. The exceptions are `hal_sync`,
    `hal_check` and `hal_elapsed`, and any of `hal_alloc`, `hal_register` and `hal_kernel` that is
    marked `@concurrent`.

    A failure raises an error from `hal.errors` and leaves nothing behind. Handles are any object
    but None. A timeout is in seconds, and may be 0 or infinite.
    """

    # Discovery

    @hookspec
    def hal_devices(self) -> list[DeviceInfo]:
        """List the backend's devices, best first.

        Raises BackendUnavailableError, with the reason and the remedy, if it cannot run here.
        """

    @hookspec
    def hal_open(self, info: DeviceInfo) -> Limits | None:
        """Tie this instance to a device that `hal_devices` listed. Return its limits, if any."""

    @hookspec
    def hal_close(self) -> None:
        """Let go of the device. Its memory has been freed, and all else dropped."""

    # Memory

    @hookspec
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Memory:
        """Allocate `nbytes`, aligned to 64 or better, with undefined contents.

        "host" memory must have a `view`. The host uses a view only while no queued work conflicts
        with it. The core asks for large pieces and pools them. Raises OutOfMemoryError.
        """

    @hookspec
    def hal_free(self, memory: Memory) -> None:
        """Free memory, from whichever hook it came. No queued work touches it any more.

        The host backend must keep it mapped for as long as an array made from its view lives.
        """

    @hookspec
    def hal_flush(self, memory: Memory, offset: int, nbytes: int) -> None:
        """Show the device what the host wrote to memory that is not `coherent`.

        The offset is a multiple of 256, and the size may be rounded up to one.
        """

    @hookspec
    def hal_invalidate(self, memory: Memory, offset: int, nbytes: int) -> None:
        """Show the host what finished work wrote there. The range is as for `hal_flush`."""

    @hookspec
    def hal_register(self, array: Bytes) -> Memory | None:
        """Let the device use shared host memory where it lies, or return None if it cannot.

        `array` starts on a page boundary, and is mapped to the end of its last page. If it is
        read-only, only copies read it; otherwise it serves as "host" memory does, but needs no
        view. The core keeps it alive until `hal_free`. Another device may have it too.
        """

    @hookspec
    def hal_borrow(self, address: int, nbytes: int) -> Memory:
        """Wrap another library's memory. Raises BufferError if it is not on this device.

        The address is rounded down to a multiple of 256, and the bytes that adds are not touched.
        """

    @hookspec
    def hal_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Sequence[int] | None:
        """Choose the order, slowest axis first, of a tensor that `put` or a spec leaves open.

        None means C order, as does leaving this hook out.
        """

    # Copy

    @hookspec
    def hal_copy(
        self, stream: Any, source: Memory, target: Memory, regions: Sequence[Region]
    ) -> None:
        """Queue a copy of each region. They have any byte offset and size, and do not overlap."""

    @hookspec
    def hal_fill(self, stream: Any, target: Memory, offset: int, nbytes: int, word: int) -> None:
        """Queue a fill with a 32-bit `word`. The offset and size are multiples of 4.

        The core makes every other fill out of copies.
        """

    @hookspec
    def hal_copy_items(self, stream: Any, source: Items, target: Items) -> None:
        """Queue a copy of each item, converted as NumPy's `astype` would, and touch nothing else.

        Both dtypes are among the device's `Limits.item_types`, and both sides have one shape, of
        one to six axes. They have no byte in common, and each reaches over less than 2 GiB and
        than `max_binding_bytes`. The source's strides may be 0 or negative. The target's are
        positive, and its last is its least. The source's least is its last, or its last but one.

        Without this hook, the core copies regions, or goes through the host.
        """

    # Barrier

    @hookspec
    def hal_barrier(self, stream: Any) -> None:
        """Make later work on `stream` wait for its earlier work, and see what that wrote.

        Between barriers a backend may run a stream's commands in any order, or at once.
        """

    # Stream sync

    @hookspec
    def hal_stream(self) -> Any:
        """Return a new stream."""

    @hookspec
    def hal_drop(self, handle: Any) -> None:
        """Destroy a stream, a kernel or a recording. No queued work uses it, or its events."""

    @hookspec
    def hal_record(self, stream: Any) -> Any:
        """Return an event that completes once all work now queued on `stream` has.

        Does not block. Work that the backend has been batching must be submitted, so that waiting
        on the event cannot hang. The core releases an event by dropping it.
        """

    @hookspec
    def hal_wait(self, stream: Any, event: Any) -> None:
        """Make later work on `stream` wait for `event`, and see what it covers. Does not block."""

    @hookspec
    def hal_sync(self, event: Any, timeout: float) -> bool:
        """Wait for `event`, and say whether it completed. If so, the host sees what it covers.

        Several threads may wait at once, while another calls other hooks. The core waits in short
        slices, so a wait that blocks signals is fine. Raises KernelError if the event completed
        and covers a kernel that failed, or DeviceLostError.
        """

    @hookspec
    def hal_check(self) -> None:
        """Raise DeviceLostError if the device has gone, for a wait that may need no event.

        It is for a device that can go while it is idle, and is called as `hal_sync` is.
        """

    @hookspec
    def hal_outside(self, stream: int) -> Any:
        """Return an event, for `hal_sync` alone, after what other libraries have queued so far.

        `stream` is theirs, as DLPack numbers it, or -1 for all. It may have been destroyed.
        """

    # Timing

    @hookspec
    def hal_stamp(self, stream: Any) -> Any:
        """Queue a reading of the device's clock, for when the stream's earlier work has finished.

        Returns a stamp, which the core releases by dropping it, perhaps before it has been taken.
        It need not hold later work back, and the backend may batch it like any command.
        """

    @hookspec
    def hal_elapsed(self, earlier: Any, later: Any) -> float:
        """Return the seconds between two stamps of one stream, which may be one and the same.

        An event after both has completed. It is called as `hal_sync` is, any number of times, and
        perhaps after the stream has been dropped.
        """

    # The driver's own handles, for other libraries

    @hookspec
    def hal_native_memory(self, memory: Memory, offset: int) -> Any:
        """Return what the driver's API calls the byte at `offset`. It becomes `Tensor.native`."""

    @hookspec
    def hal_native_stream(self, stream: Any) -> Any:
        """Return what another library needs to queue work on `stream`. It becomes `Stream.native`.

        Such work counts as the stream's own. It comes after `hal_barrier` and `hal_record`, and
        the next `hal_barrier`, and any event recorded after that, must cover it.
        """

    @hookspec
    def hal_borrow_stream(self, native: Any) -> Any:
        """Like `hal_stream`, over another library's stream, which `hal_drop` leaves alone.

        `native` is what the user gave. Raises TypeError or ValueError if it names no stream.
        """

    # Kernels

    @hookspec
    def hal_kernel(self, program: "Program") -> Any:
        """Return a kernel. `program.form` is one of the backend's `kernel_forms`.

        Or it is "slang": source text for its `slang_target`, with a function `hal_main`. That takes
        one block of bytes: each tensor's address and size in bytes, as two uint64, and then the
        scalars, as the interface packs them. docs/backends.md has the rest.

        Raises ValueError if it does not compile, or asks for more than the device has. If it is
        `Reflected`, a launch that does not fit it is refused before it is queued.
        """

    @hookspec
    def hal_launch(
        self,
        stream: Any,
        kernel: Any,
        size: tuple[int, int, int],
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
    ) -> None:
        """Queue a run of at least `size` invocations along each axis.

        `bindings` and `scalars` match the program's interface, or the kernel's. With neither, the
        tensors that are read come first. An empty tensor has a size of 0, and one byte to point at.
        """

    @hookspec
    def hal_dispatch(
        self,
        stream: Any,
        kernel: Any,
        size: tuple[int, int, int] | Binding,
        bindings: Sequence[Binding],
        scalars: Sequence[Any],
        shared_bytes: int,
    ) -> None:
        """Like `hal_launch`, for a launch that uses one of two of the device's `Limits.features`.

        With "indirect_launch", `size` may be a tensor of three uint32, which count the workgroups
        when the launch runs. With "dynamic_shared_memory", each workgroup gets `shared_bytes` more.
        """

    # Replay. Without these, the core queues a capture's commands again, one by one.

    @hookspec
    def hal_capture(self, record: Callable[[Any], None]) -> Any:
        """Call `record` with a stream that runs nothing, and return a recording of its commands.

        They are copies, fills, launches and barriers, by any of the hooks for those.
        """

    @hookspec
    def hal_replay(self, stream: Any, recording: Any) -> None:
        """Queue a recording as one command. It may be queued again before it has run."""

    # Memory and events between processes

    @hookspec
    def hal_export(self, memory: Memory) -> Export:
        """Describe exportable memory for other processes. Called at most once an allocation."""

    @hookspec
    def hal_import(self, export: Export) -> Memory:
        """Open memory that another process exported. The descriptor stays the caller's.

        `export` comes from outside: check it, and raise CorruptDataError if it is wrong.
        """

    @hookspec
    def hal_import_private(self, export: Export) -> Memory:
        """Like `hal_import`, for memory that no longer changes, as a bundle's does not.

        What another library writes to it, having been given it by DLPack, reaches no other import.
        """

    @hookspec
    def hal_hand_over(self, stream: Any, memory: Memory, offset: int, nbytes: int) -> None:
        """Queue whatever another process needs before it uses these bytes of shared memory.

        Without this and `hal_take_over`, it is enough that the work on them has finished.
        """

    @hookspec
    def hal_take_over(self, stream: Any, memory: Memory, offset: int, nbytes: int) -> None:
        """Queue the counterpart of a `hal_hand_over` that has run, in any process.

        Neither is called for bytes whose values no longer matter. A bundle is handed over once, and
        each reader takes it over. A borrower may have died without handing its loan back.
        """

    @hookspec
    def hal_export_event(self, stream: Any) -> tuple[Any, bytes]:
        """Like `hal_record`, with a token of at most 128 bytes for other processes.

        The token is good for as long as the event is kept.
        """

    @hookspec
    def hal_import_event(self, token: bytes) -> Any:
        """Return another process's event. Raises CorruptDataError if the token is wrong."""

    @hookspec
    def hal_lease(self, memory: Memory, nbytes: int) -> Bytes:
        """Return a new writable array over the start of imported memory. Host backend only.

        It is the `base` of every array made from it, so its death says that they are all gone. It
        outlives `hal_free` and the exporter. A forked child gets a private copy of its bytes.
        """

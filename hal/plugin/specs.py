# mypy: disable-error-code="empty-body"
"""The hook specs: the contract between the core and a backend."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pluggy

from hal.plugin.handles import (
    Binding,
    BundleInfo,
    Bytes,
    Descriptor,
    DeviceInfo,
    Export,
    Kind,
    Limits,
    Memory,
    Region,
)

if TYPE_CHECKING:
    from hal.plugin.programs import Program

API_VERSION = 1

hookimpl = pluggy.HookimplMarker("hal")
_hookspec = pluggy.HookspecMarker("hal")(firstresult=True)

#: The hooks of a set take each other's handles, so a backend implements all of a set or none.
HOOK_SETS = (
    ("alloc", "free", "copy", "fill", "barrier", "stream", "drop", "record", "wait", "sync"),
    ("kernel", "launch"),
    ("capture", "replay"),
    ("flush", "invalidate"),
    ("export", "import"),
    ("export_event", "import_event"),
    ("listen", "locate", "accept", "ready", "connect", "send", "recv", "hang_up"),
    (
        *("create", "extend", "write", "map", "commit", "release"),
        *("attach", "refer", "follow", "unlink", "list", "collect"),
    ),
)
#: These take the handles of other hooks, so they come from the backend that has those, or from
#: none: the core does without them.
OPTIONAL_HOOKS = (
    *("kernel", "launch", "capture", "replay"),
    *("flush", "invalidate", "register", "layout", "borrow", "outside", "check"),
    *("export", "import", "export_event", "import_event"),
    "capacity",
)


class HookSpecs:
    """Every hook, with its contract.

    The core checks arguments first: ranges are in bounds, sizes are positive, handles are live.
    It calls one device's hooks from any thread, but one at a time, except for `hal_sync`. The hooks
    of the host backend that serve workers and bundles are called concurrently.

    A failure raises an error from `hal.errors` and leaves nothing behind. Handles are any object
    but None. A timeout is in seconds, and may be 0 or infinite.
    """

    # Discovery

    @_hookspec
    def hal_devices(self) -> list[DeviceInfo]:
        """List the backend's devices, best first.

        Raises BackendUnavailableError, with the reason and the remedy, if it cannot run here.
        """

    @_hookspec
    def hal_open(self, info: DeviceInfo) -> Limits | None:
        """Tie this instance to a device that `hal_devices` listed. Return its limits, if any."""

    @_hookspec
    def hal_close(self) -> None:
        """Let go of the device. Its memory has been freed, and all else dropped."""

    # Memory

    @_hookspec
    def hal_alloc(self, nbytes: int, kind: Kind, exportable: bool) -> Memory:
        """Allocate `nbytes`, aligned to 64 or better, with undefined contents.

        "host" memory must have a `view`. The host uses a view only while no queued work conflicts
        with it. The core asks for large pieces and pools them. Raises OutOfMemoryError.
        """

    @_hookspec
    def hal_free(self, memory: Memory) -> None:
        """Free memory, from whichever hook it came. No queued work touches it any more.

        The host backend must keep it mapped for as long as an array made from its view lives.
        """

    @_hookspec
    def hal_flush(self, memory: Memory, offset: int, nbytes: int) -> None:
        """Show the device what the host wrote to memory that is not `coherent`.

        The offset is a multiple of 256, and the size may be rounded up to one.
        """

    @_hookspec
    def hal_invalidate(self, memory: Memory, offset: int, nbytes: int) -> None:
        """Show the host what finished work wrote there. The range is as for `hal_flush`."""

    @_hookspec
    def hal_register(self, array: Bytes) -> Memory | None:
        """Let the device use shared host memory where it lies, or return None if it cannot.

        `array` starts on a page boundary, and is mapped to the end of its last page. If it is
        read-only, only copies read it; otherwise it serves as "host" memory does, but needs no
        view. The core keeps it alive until `hal_free`. Another device may have it too.
        """

    @_hookspec
    def hal_borrow(self, address: int, nbytes: int) -> Memory:
        """Wrap another library's memory. Raises BufferError if it is not on this device.

        The address is rounded down to a multiple of 256, and the bytes that adds are not touched.
        """

    @_hookspec
    def hal_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Sequence[int] | None:
        """Choose the order, slowest axis first, of a tensor that `put` or a spec leaves open.

        None means C order, as does leaving this hook out.
        """

    # Copy

    @_hookspec
    def hal_copy(
        self, stream: Any, source: Memory, target: Memory, regions: Sequence[Region]
    ) -> None:
        """Queue a copy of each region. They have any byte offset and size, and do not overlap."""

    @_hookspec
    def hal_fill(self, stream: Any, target: Memory, offset: int, nbytes: int, word: int) -> None:
        """Queue a fill with a 32-bit `word`. The offset and size are multiples of 4.

        The core makes every other fill out of copies.
        """

    # Barrier

    @_hookspec
    def hal_barrier(self, stream: Any) -> None:
        """Make later work on `stream` wait for its earlier work, and see what that wrote.

        Between barriers a backend may run a stream's commands in any order, or at once.
        """

    # Stream sync

    @_hookspec
    def hal_stream(self) -> Any:
        """Return a new stream."""

    @_hookspec
    def hal_drop(self, handle: Any) -> None:
        """Destroy a stream, a kernel or a recording. No queued work uses it, or its events."""

    @_hookspec
    def hal_record(self, stream: Any) -> Any:
        """Return an event that completes once all work now queued on `stream` has.

        Does not block. Work that the backend has been batching must be submitted, so that waiting
        on the event cannot hang. The core releases an event by dropping it.
        """

    @_hookspec
    def hal_wait(self, stream: Any, event: Any) -> None:
        """Make later work on `stream` wait for `event`, and see what it covers. Does not block."""

    @_hookspec
    def hal_sync(self, event: Any, timeout: float) -> bool:
        """Wait for `event`, and say whether it completed. If so, the host sees what it covers.

        Several threads may wait at once, while another calls other hooks. The core waits in short
        slices, so a wait that blocks signals is fine. Raises KernelError if the event completed
        and covers a kernel that failed, or DeviceLostError.
        """

    @_hookspec
    def hal_check(self) -> None:
        """Raise DeviceLostError if the device has gone, for a wait that may need no event.

        It is for a device that can go while it is idle, and is called as `hal_sync` is.
        """

    @_hookspec
    def hal_outside(self, stream: int) -> Any:
        """Return an event, for `hal_sync` alone, after what other libraries have queued so far.

        `stream` is theirs, as DLPack numbers it, or -1 for all. It may have been destroyed.
        """

    # Kernels

    @_hookspec
    def hal_kernel(self, program: "Program") -> Any:
        """Return a kernel. `program.form` is one of the backend's `kernel_forms`.

        Raises ValueError if it does not compile, or asks for more than the device has. If it is
        `Reflected`, a launch that does not fit it is refused before it is queued.
        """

    @_hookspec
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

    # Replay. Without these, the core queues a capture's commands again, one by one.

    @_hookspec
    def hal_capture(self, record: Callable[[Any], None]) -> Any:
        """Call `record` with a stream that runs nothing, and return a recording of its commands.

        They are copies, fills, launches and barriers.
        """

    @_hookspec
    def hal_replay(self, stream: Any, recording: Any) -> None:
        """Queue a recording as one command. It may be queued again before it has run."""

    # IPC messaging: memory

    @_hookspec
    def hal_export(self, memory: Memory) -> Export:
        """Describe exportable memory for other processes. Called at most once an allocation."""

    @_hookspec
    def hal_import(self, export: Export) -> Memory:
        """Open memory that another process exported. The descriptor stays the caller's.

        `export` comes from outside: check it, and raise CorruptDataError if it is wrong.
        """

    @_hookspec
    def hal_export_event(self, stream: Any) -> tuple[Any, bytes]:
        """Like `hal_record`, with a token of at most 128 bytes for other processes.

        The token is good for as long as the event is kept.
        """

    @_hookspec
    def hal_import_event(self, token: bytes) -> Any:
        """Return another process's event. Raises CorruptDataError if the token is wrong."""

    @_hookspec
    def hal_lease(self, memory: Memory, nbytes: int) -> Bytes:
        """Return a new writable array over the start of imported memory. Host backend only.

        It is the `base` of every array made from it, so its death says that they are all gone. It
        outlives `hal_free` and the exporter. A forked child gets a private copy of its bytes.
        """

    # IPC messaging: channels

    @_hookspec
    def hal_listen(self, name: str | None) -> tuple[Any, str]:
        """Return a new listener, and the address by which another process connects to it.

        It has `name`, if one is given, until it is hung up or its process dies. Raises
        AlreadyExistsError if another listener of this user's has that.
        """

    @_hookspec
    def hal_locate(self, name: str) -> tuple[str, int] | None:
        """Return the address and the process id of the listener that has a name, or None."""

    @_hookspec
    def hal_accept(self, listener: Any, pid: int | None, timeout: float) -> Any | None:
        """Return a channel to process `pid`, or to any of this user's, or None if none has come.

        Any other process is turned away. One that stalls as it connects does not hold up the rest.
        """

    @_hookspec
    def hal_ready(self, listener: Any, timeout: float) -> list[Any]:
        """Wait for news, and list those that have some. The list may be empty.

        They are the listener's channels that have a message or whose peer has gone, and the
        listener itself if a process is connecting. Its channels are hung up on this thread.
        """

    @_hookspec
    def hal_connect(self, address: str) -> Any:
        """Return a channel to the listener at `address`. Raises NotFoundError if there is none."""

    @_hookspec
    def hal_send(self, channel: Any, data: bytes, descriptors: Sequence[Descriptor]) -> None:
        """Send one message of at most 250 bytes, and duplicates of at most 250 descriptors.

        Messages arrive whole and in order, and the receiver sees all that the sender wrote to
        shared memory beforehand. It never blocks. It may raise ClosedError if the peer has gone,
        or has left over 16 messages unread, or as many as `hal_capacity` says. One thread may send
        while another receives.
        """

    @_hookspec
    def hal_recv(self, channel: Any, timeout: float) -> tuple[bytes, Sequence[Descriptor]] | None:
        """Return the next message, or None if none came in time.

        Once the peer has hung up or died, and its messages have been read, every call raises
        ClosedError, even if a child of the peer lives on. Ctrl-C interrupts the wait, and a long
        wait uses no CPU. The last descriptors are missing if this process has no room for them.
        """

    @_hookspec
    def hal_capacity(self, channel: Any) -> int:
        """Return how many unread messages the channel holds each way, which is at least 16.

        It bounds how many of one client's calls a server's threads can run at once.
        """

    @_hookspec
    def hal_hang_up(self, endpoint: Any) -> None:
        """Close a channel, or a listener but not its channels. A forked child has none open."""

    # Named memory: host backend only

    @_hookspec
    def hal_create(self, name: str, nbytes: int, replace: bool) -> Any:
        """Return a draft of `nbytes`, which no other process can see yet.

        Raises OutOfMemoryError, after collecting dead bundles, or AlreadyExistsError if
        `hal_commit` would as things stand.
        """

    @_hookspec
    def hal_extend(self, draft: Any, nbytes: int) -> None:
        """Grow a draft to `nbytes` with zeros, or cut it back. Raises OutOfMemoryError."""

    @_hookspec
    def hal_map(self, draft: Any, offset: int, nbytes: int) -> Bytes:
        """Return a writable array over a part of a draft. Raises OutOfMemoryError.

        It stays valid for as long as it lives. After `hal_commit`, writing to it changes only it.
        """

    @_hookspec
    def hal_write(self, draft: Any, offset: int, pieces: Sequence[Any]) -> None:
        """Write C-contiguous NumPy arrays end to end. Raises OutOfMemoryError."""

    @_hookspec
    def hal_commit(self, draft: Any, persist: bool) -> None:
        """Give the draft its name, in one step. This process then holds it until `hal_release`.

        Raises AlreadyExistsError if the name's bundle persists or is held by its publisher, unless
        the draft was created with `replace`. A forked child holds nothing.
        """

    @_hookspec
    def hal_release(self, draft: Any) -> None:
        """Discard a draft, or stop holding a committed one. May be called twice."""

    @_hookspec
    def hal_attach(self, name: str, private: bool) -> "Bytes | None":
        """Map a live bundle, page-aligned, or return None if there is none.

        The array is read-only, or copy-on-write if `private`. This process is a reader until the
        array and all that were made from it are gone.
        """

    @_hookspec
    def hal_refer(self, array: Bytes) -> Export | None:
        """Describe a read-only result of `hal_attach` or `hal_follow` for another process.

        It means that memory, whatever has become of the name. Returns None if it cannot be done.
        """

    @_hookspec
    def hal_follow(self, export: Export) -> Bytes:
        """Like `hal_attach`, from what `hal_refer` gave. Raises CorruptDataError if it is wrong."""

    @_hookspec
    def hal_unlink(self, name: str) -> bool:
        """Remove the name, and say whether a live bundle had it. Readers keep their memory."""

    @_hookspec
    def hal_list(self, most: int | None) -> list[BundleInfo]:
        """List the named listeners, and the bundles that persist or have a publisher or reader.

        With `most`, it looks at no more than that many names.
        """

    @_hookspec
    def hal_collect(self) -> int:
        """Remove the bundles that are not live, and return their total size."""

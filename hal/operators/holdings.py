"""What a stream resource and its operators share: their memory, and whose turn it is."""

import weakref
from collections import Counter
from typing import Any

import numpy as np

from hal._facade import inner_of
from hal._native import Lock
from hal.device.device import Device
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.engine.arranged import view_for
from hal.engine.backlog import position
from hal.engine.spec import TensorSpec
from hal.engine.storage import Storage
from hal.errors import ClosedError, OutOfMemoryError
from hal.transfer.matching import flatten


class Holdings:
    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream
        #: One for a whole build or call, and one that is never held for long, for the tables.
        self.lock, self.tables = Lock(), Lock()
        self.is_closed = False
        self.workspace: Tensor | None = None
        #: The purpose and size of each live tensor that was made here.
        self.ledger = weakref.WeakKeyDictionary[Storage, tuple[str, int]]()
        #: The static builds, evicted ones too. Each has a `capture` and `uses_workspace`.
        self.statics = weakref.WeakSet[Any]()
        #: The builds that are running, each with its workspace: one may call others.
        self.running: list[tuple[Any, Tensor | None]] = []

    def turn(self) -> Any:
        """The lock for a build or a call."""
        if position.is_callback or self.is_closed:
            refuse_in_callback()
            self.check_open()
        return self.lock

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("The stream resource is closed. stream.resource gives a new one.")

    def allocate(self, specs: Any, purpose: str) -> Any:
        check_purpose(purpose)
        return self._entered(self.device.allocate(specs, stream=self._setup_stream()), purpose)

    def put(self, tree: Any, purpose: str, keep_order: bool = False) -> Any:
        check_purpose(purpose)
        tensors = self.device.put(tree, keep_order=keep_order, stream=self._setup_stream())
        return self._entered(tensors, purpose)

    def report(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        with self.tables:
            entries = list(self.ledger.items())
        for storage, (purpose, nbytes) in entries:
            if not (storage.freed or storage.engine.closed):
                totals[purpose] += nbytes
        return dict(sorted(totals.items()))

    def live_workspace(self) -> Tensor | None:
        workspace = self.workspace
        return None if workspace is None or workspace.freed else workspace

    def workspace_of(self, nbytes: int, purpose: str | None = None) -> Tensor:
        """Return the whole workspace, which has at least this size. None keeps its purpose."""
        old = self.live_workspace()
        if old is not None and old.nbytes >= nbytes:
            return old if purpose is None else self._entered(old, purpose)
        if purpose is None:
            purpose = "workspace" if old is None else self.ledger[inner_of(old).storage][0]
        # With room to spare, or sizes that creep up would replace it every time.
        roomy = max(nbytes, 0 if old is None else old.nbytes * 3 // 2)
        try:
            new = self.device.zeros(roomy, np.uint8, stream=self._setup_stream())
        except OutOfMemoryError:
            new = self.device.zeros(nbytes, np.uint8, stream=self._setup_stream())
        self.move_workspace(self._entered(new, purpose))
        return new

    def workspace_for(self, spec: TensorSpec | None) -> Tensor | None:
        if spec is None:
            return None
        transfers = self.device.transfers
        whole = inner_of(self.workspace_of(transfers.nbytes(spec)))
        return Tensor(self.device, view_for(whole.storage, 0, transfers.device_spec(spec)))

    def move_workspace(self, workspace: Tensor | None) -> None:
        self.workspace = workspace
        for static in self.statics:
            if static.uses_workspace:
                static.capture = None  # to be recorded again at its next call

    def stream_for_call(self, uses_workspace: bool) -> Stream:
        """Inside a capture or another operator, that one's stream. Otherwise its own."""
        if self.is_closed:
            self.check_open()
        if uses_workspace:
            if self.workspace is not None and inner_of(self.workspace).storage.freed:
                self.move_workspace(None)
            for outer, workspace in self.running:
                if workspace is not None:
                    raise RuntimeError(
                        "An operator that uses the workspace cannot call another that does, which "
                        "would overwrite it. Give one of them tensors of its own."
                    )
                outer.uses_workspace = True
        stream: Stream = inner_of(self.device).caller.owner or self.stream
        return stream

    def discard(self, spared_storages: set[Storage], spared_statics: set[Any]) -> None:
        for static in set(self.statics) - spared_statics:
            static.capture = None
        for storage in set(self.ledger) - spared_storages:
            storage.free()

    def _setup_stream(self) -> Stream:
        """A stream that is not being captured."""
        is_captured = inner_of(self.stream).timeline.captured is not None
        return self.device.stream() if is_captured else self.stream

    def _entered(self, tree: Any, purpose: str) -> Any:
        with self.tables:
            for view in flatten(tree, "tree").arrays:
                self.ledger[view.storage] = purpose, view.nbytes
        return tree


def check_purpose(purpose: object) -> None:
    if not isinstance(purpose, str):
        raise TypeError(f"purpose must be a name, such as 'weights', not {purpose!r}.")


def refuse_in_callback() -> None:
    if position.is_callback:
        raise RuntimeError(
            "A host callback cannot build or call operators, or change their resource: calls that "
            "wait for it may be using that. Hand the work to another thread."
        )

"""The stream resource."""

import contextlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from hal._checks import check_count
from hal.device.arranged import ArrangedTensor, tensor_for
from hal.device.backlog import position
from hal.device.operators.built import DynamicOperator, Prepared, StaticOperator
from hal.device.operators.content import Content
from hal.device.operators.definition import Operator, OperatorCall
from hal.device.spec import TensorSpec
from hal.device.tensor import Claim, Tensor
from hal.errors import ClosedError, OutOfMemoryError
from hal.tree.flatten import Flat

if TYPE_CHECKING:
    from hal.device.stream import Stream

_Built = TypeVar("_Built", StaticOperator, DynamicOperator)
#: An operator's content, and its inputs' specs if it is static.
_Key: TypeAlias = tuple[Hashable, tuple[TensorSpec, ...] | None]


class StreamResource:
    """`Stream.resource`: scratch memory, weights and built operators for one stream.

    Thread-safe: its builds and its operators' calls take turns. A host callback may only look.
    """

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._device = stream._device
        #: One for a whole build or call, and one that is never held for long, for the two tables.
        self._lock, self._tables = threading.RLock(), threading.RLock()
        self._closed = False
        self._workspace: Tensor | None = None
        #: The purpose and size of each live tensor that was made here.
        self._ledger = weakref.WeakKeyDictionary[Claim, tuple[str, int]]()
        #: Both kinds of operator, least recently asked for first.
        self._cache: dict[_Key, Any] = {}
        self._capacity = 64
        #: These include the evicted ones that someone still holds.
        self._prepared = weakref.WeakValueDictionary[Hashable, Prepared]()
        self._statics = weakref.WeakSet[StaticOperator]()
        #: The operators that are running, each with its workspace: one may call others.
        self._running: list[tuple[object, Tensor | None]] = []

    @property
    def stream(self) -> "Stream":
        return self._stream

    # Memory

    @property
    def current_workspace(self) -> Tensor | None:
        """The whole workspace, as uint8, or None if there is none yet."""
        workspace = self._workspace
        return None if workspace is None or workspace.freed else workspace

    def workspace(self, nbytes: int) -> Tensor:
        """Return the workspace, first replacing it with a larger one of zeros if it is too small.

        That does not wait, and work that is queued keeps the old one.
        """
        nbytes = check_count("nbytes", nbytes)
        with self._turn():
            old = self.current_workspace
            if old is not None and old.nbytes >= nbytes:
                return old
            # With room to spare, or sizes that creep up would replace it every time.
            roomy = max(nbytes, 0 if old is None else old.nbytes * 3 // 2)
            try:
                new = self._device.zeros(roomy, np.uint8, stream=self._setup_stream())
            except OutOfMemoryError:
                new = self._device.zeros(nbytes, np.uint8, stream=self._setup_stream())
            self._move_workspace(self._entered(new, "workspace"))
            return new

    def allocate(self, specs: Any, purpose: str) -> Any:
        """Like `Device.allocate`. The tensors count towards `purpose`, and go with `close`."""
        with self._turn():
            return self._entered(self._device.allocate(specs, stream=self._setup_stream()), purpose)

    def put(self, tree: Any, purpose: str = "weights", *, keep_order: bool = False) -> Any:
        """Like `Device.put`. The tensors count towards `purpose`, and go with `close`."""
        with self._turn():
            tensors = self._device.put(tree, keep_order=keep_order, stream=self._setup_stream())
            return self._entered(tensors, purpose)

    def report(self) -> dict[str, int]:
        """The bytes of its live tensors, by purpose."""
        totals: Counter[str] = Counter()
        with self._tables:
            entries = list(self._ledger.items())
        for claim, (purpose, nbytes) in entries:
            if not (claim.freed or claim.context.closed):
                totals[purpose] += nbytes
        return dict(sorted(totals.items()))

    # Operators

    @property
    def capacity(self) -> int:
        """How many operators it caches. An evicted one works for as long as it is held."""
        return self._capacity

    @capacity.setter
    def capacity(self, count: int) -> None:
        self._capacity = check_count("capacity", count)
        self._evict(self._capacity)

    def build_static(self, operator: Operator, *inputs: Any) -> StaticOperator:
        """Return the operator for these specs, or ones like these arrays, from the cache or new."""
        specs = self._specs_of(inputs)

        def build(prepared: Prepared) -> StaticOperator:
            self._statics.add(built := StaticOperator(self, prepared, specs))
            built._record()
            return built

        return self._build(operator, specs, build)

    def build_dynamic(self, operator: Operator) -> DynamicOperator:
        """Return the operator for inputs of any shape, from the cache or new."""
        return self._build(operator, None, lambda prepared: DynamicOperator(self, prepared))

    def find_static(self, operator: Operator, *inputs: Any) -> StaticOperator | None:
        """Like `build_static`, but None if it is not in the cache."""
        found: StaticOperator | None = self._find((Content(operator).key, self._specs_of(inputs)))
        return found

    def find_dynamic(self, operator: Operator) -> DynamicOperator | None:
        """Like `build_dynamic`, but None if it is not in the cache."""
        found: DynamicOperator | None = self._find((Content(operator).key, None))
        return found

    def close(self) -> None:
        """Free its tensors and its operators. Work that is already queued is not affected."""
        _refuse_in_callback()
        with self._lock:
            self._closed, self._workspace = True, None
            self._evict(0)
            for prepared in list(self._prepared.values()):
                prepared.kernels = None
            self._discard(set(), set())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._cache)} operators, {self.report()}"
        return f"<hal.StreamResource on {self._device.info.id}: {state}>"

    def _turn(self) -> Any:
        """The lock for a build or a call."""
        if position.number != math.inf:
            _refuse_in_callback()
        if self._closed:
            raise _closed()
        return self._lock

    def _specs_of(self, inputs: Sequence[Any]) -> tuple[TensorSpec, ...]:
        return tuple(self._device.transfers.device_spec(_input_spec(each)) for each in inputs)

    def _find(self, key: _Key) -> Any:
        self._stream._context.check_open()
        if self._closed:
            raise _closed()
        with self._tables:
            built = self._cache.pop(key, None)
            if built is None or any(claim.freed for claim in built._claims):
                return None
            self._cache[key] = built
            return built

    def _build(
        self,
        operator: Operator,
        specs: tuple[TensorSpec, ...] | None,
        build: Callable[[Prepared], _Built],
    ) -> _Built:
        content = Content(operator)

        def attempt() -> _Built:
            with self._undone_on_failure():
                prepared = self._prepared.get(content.key)
                if prepared is None or any(claim.freed for claim in prepared.claims):
                    weights = self.put(arrays := operator.weights())
                    frozen = content.frozen(arrays)
                    prepared = Prepared(frozen, weights, frozen.kernels(self._device))
                    self._prepared[content.key] = prepared
                return build(prepared)

        with self._turn():
            built: _Built | None = self._find((content.key, specs))
            if built is None:
                try:
                    built = attempt()
                except OutOfMemoryError:
                    if not self._cache:
                        raise
                    self._evict(0)
                built = built or attempt()
                with self._tables:
                    self._cache[content.key, specs] = built
                self._evict(self._capacity)
            return built

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Free what a failed build made, which the error's traceback would keep alive."""
        claims, statics = weakref.WeakSet(self._ledger), weakref.WeakSet(self._statics)
        contents, workspace = set(self._prepared), self._workspace
        try:
            yield
        except BaseException:
            for content in set(self._prepared) - contents:
                self._prepared.pop(content, None)
            if self._workspace is not workspace:
                self._move_workspace(workspace)
            self._discard(set(claims), set(statics))
            raise

    def _discard(self, spared_claims: set[Claim], spared_statics: set[StaticOperator]) -> None:
        for static in set(self._statics) - spared_statics:
            static._capture = None
        for claim in set(self._ledger) - spared_claims:
            claim.free()

    def _evict(self, keep: int) -> None:
        with self._tables:
            for _ in range(len(self._cache) - keep):
                del self._cache[next(iter(self._cache))]

    def _move_workspace(self, workspace: Tensor | None) -> None:
        self._workspace = workspace
        for static in self._statics:
            if static._uses_workspace:
                static._capture = None  # to be recorded again at its next call

    def _workspace_for(self, spec: TensorSpec | None) -> Tensor | None:
        if spec is None:
            return None
        transfers = self._device.transfers
        whole = self.workspace(transfers.nbytes(spec))
        return tensor_for(whole._claim, 0, transfers.device_spec(spec))

    def _stream_for_call(self, uses_workspace: bool) -> "Stream":
        """Inside a capture or another operator, that one's stream. Otherwise its own."""
        if self._closed:
            raise _closed()
        if uses_workspace:
            if self._workspace is not None and self._workspace._claim.freed:
                self._move_workspace(None)
            for outer, workspace in self._running:
                if workspace is not None:
                    raise RuntimeError(
                        "An operator that uses the workspace cannot call another that does, which "
                        "would overwrite it. Give one of them tensors of its own."
                    )
                if isinstance(outer, StaticOperator):
                    outer._uses_workspace = True
        stream: Stream = self._stream._context.caller.stream or self._stream
        return stream

    def _setup_stream(self) -> "Stream":
        """A stream that is not being captured."""
        return self._stream if self._stream._timeline.captured is None else self._device.stream()

    def _run(
        self,
        built: StaticOperator | DynamicOperator,
        stream: "Stream",
        inputs: Sequence[Tensor],
        out: Any,
        workspace: Tensor | None,
    ) -> None:
        prepared, caller = built._prepared, stream._context.caller
        if isinstance(workspace, ArrangedTensor):
            workspace._empty(stream._timeline)
        call = OperatorCall(stream, self, prepared.weights, prepared.kernels, out, workspace)
        outer, depth = caller.stream, len(self._running)
        try:
            caller.stream = stream
            self._running.append((built, workspace))
            prepared.run(call, inputs)
        finally:
            caller.stream = outer
            del self._running[depth:]

    def _entered(self, tree: Any, purpose: str) -> Any:
        if not isinstance(purpose, str):
            raise TypeError(f"purpose must be a name, such as 'weights', not {purpose!r}.")
        with self._tables:
            for tensor in Flat(tree, "tree").arrays:
                self._ledger[tensor._claim] = purpose, tensor.nbytes
        return tree


def _input_spec(example: Any) -> TensorSpec:
    """A tensor's order counts, since it is copied as it lies. An array takes the device's."""
    spec = TensorSpec.of(example)
    if isinstance(example, TensorSpec):
        return spec
    return TensorSpec(
        spec.shape, spec.dtype, order=spec.order if isinstance(example, Tensor) else None
    )


def _refuse_in_callback() -> None:
    if position.number != math.inf:
        raise RuntimeError(
            "A host callback cannot build or call operators, or change their resource: calls that "
            "wait for it may be using that. Hand the work to another thread."
        )


def _closed() -> ClosedError:
    return ClosedError("The stream resource is closed. stream.resource gives a new one.")

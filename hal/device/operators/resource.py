"""The stream resource."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from hal._checks import check_count
from hal.device import commands
from hal.device.arranged import tensor_for
from hal.device.operators.built import DynamicOperator, Prepared, StaticOperator
from hal.device.operators.definition import Content, Operator, OperatorCall
from hal.device.spec import TensorSpec
from hal.device.tensor import Claim, Tensor
from hal.errors import ClosedError, OutOfMemoryError
from hal.tree.flatten import Flat

if TYPE_CHECKING:
    from hal.device.stream import Stream

_Built = TypeVar("_Built", StaticOperator, DynamicOperator)


class StreamResource:
    """`Stream.resource`: scratch memory, weights and built operators for one stream.

    Thread-safe: its builds and its operators' calls take turns.
    """

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._device = stream._device
        self._lock = threading.RLock()
        self._closed = False
        self._workspace: Tensor | None = None
        #: The purpose and size of each live tensor that was made here.
        self._ledger: weakref.WeakKeyDictionary[Claim, tuple[str, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._capacity = 64
        #: Both kinds of operator, least recently asked for first. A dynamic one has no specs.
        self._cache: dict[tuple[Hashable, tuple[TensorSpec, ...] | None], Any] = {}
        #: These include the evicted ones that someone still holds.
        self._prepared: weakref.WeakValueDictionary[Hashable, Prepared] = (
            weakref.WeakValueDictionary()
        )
        self._statics: weakref.WeakSet[StaticOperator] = weakref.WeakSet()
        #: The calls in progress: an operator may call others.
        self._calls: list[OperatorCall] = []

    # Memory

    @property
    def current_workspace(self) -> Tensor | None:
        """The whole workspace, as uint8, or None if none has been asked for."""
        return self._workspace

    def workspace(self, nbytes: int) -> Tensor:
        """Return the workspace, first replacing it with a larger one of zeros if it is too small.

        That does not wait, and work that is queued keeps the old one.
        """
        nbytes = check_count("nbytes", nbytes)
        with self._lock:
            self._check_open()
            old = self._workspace
            if old is not None and old.nbytes >= nbytes and not old.freed:
                return old
            # With room to spare, or sizes that creep up would replace it every time.
            roomy = 0 if old is None or old.freed else old.nbytes * 3 // 2
            del old
            self._move_workspace(None)
            try:
                new = self._device.empty(max(nbytes, roomy), np.uint8)
            except OutOfMemoryError:
                new = self._device.empty(nbytes, np.uint8)
            context, timeline = self._stream._context, self._stream._timeline
            if span := new._span():  # now, and not at each replay of a capture that is open
                timeline = timeline if timeline.captured is None else context.default_timeline()
                commands.fill(context, timeline, span, b"\0")
            self._move_workspace(self._entered(new, "workspace"))
            return new

    def allocate(self, specs: Any, purpose: str) -> Any:
        """Like `Device.allocate`. The tensors count towards `purpose`, and go with `close`."""
        with self._lock:
            self._check_open(purpose)
            return self._entered(self._device.allocate(specs, stream=self._setup_stream()), purpose)

    def put(self, tree: Any, purpose: str = "weights") -> Any:
        """Like `Device.put`. The tensors count towards `purpose`, and go with `close`."""
        with self._lock:
            self._check_open(purpose)
            return self._entered(self._device.put(tree, stream=self._setup_stream()), purpose)

    def report(self) -> dict[str, int]:
        """The bytes of its live tensors, by purpose."""
        totals: Counter[str] = Counter()
        with self._lock:
            for claim, (purpose, nbytes) in list(self._ledger.items()):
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
        with self._lock:
            self._capacity = check_count("capacity", count)
            self._evict()

    def build_static(self, operator: Operator, *inputs: Any) -> StaticOperator:
        """Return the operator for these specs, or ones like these arrays, from the cache or new."""
        specs = self._specs_of(inputs)

        def build(prepared: Prepared) -> StaticOperator:
            tensors = self.allocate(specs, "inputs")
            outputs = self.allocate(prepared.operator.outputs(*specs), "outputs")
            self._statics.add(built := StaticOperator(self, prepared, tensors, outputs))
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
        with self._lock:
            self._closed, self._workspace = True, None
            self._cache.clear()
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

    def _specs_of(self, inputs: Sequence[Any]) -> tuple[TensorSpec, ...]:
        specs = (
            each if isinstance(each, TensorSpec) else TensorSpec(*_shape_and_dtype(each))
            for each in inputs
        )
        return tuple(map(self._device.transfers.device_spec, specs))

    def _find(self, key: Any) -> Any:
        with self._lock:
            self._check_open()
            if (built := self._cache.pop(key, None)) is not None:
                self._cache[key] = built
            return built

    def _build(
        self,
        operator: Operator,
        specs: tuple[TensorSpec, ...] | None,
        build: Callable[[Prepared], _Built],
    ) -> _Built:
        content = Content(operator)
        with self._lock:
            built: _Built | None = self._find((content.key, specs))
            if built is None:
                with self._undone_on_failure():
                    if (prepared := self._prepared.get(content.key)) is None:
                        frozen = content.frozen()
                        weights = self.put(frozen.weights())
                        prepared = Prepared(frozen, weights, frozen.kernels(self._device))
                        self._prepared[content.key] = prepared
                    built = self._cache[content.key, specs] = build(prepared)
                self._evict()
            return built

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Free what a failed build made, which the error's traceback would keep alive."""
        claims, statics = weakref.WeakSet(self._ledger), set(self._statics)
        contents, cached = set(self._prepared), set(self._cache)
        try:
            yield
        except BaseException:
            for key in self._cache.keys() - cached:
                del self._cache[key]
            for content in set(self._prepared) - contents:
                self._prepared.pop(content, None)
            if self._workspace is not None and self._workspace._claim not in claims:
                self._move_workspace(None)
            self._discard(set(claims), statics)
            raise

    def _discard(self, spared_claims: set[Claim], spared_statics: set[StaticOperator]) -> None:
        for static in set(self._statics) - spared_statics:
            static._capture = None
        for claim in set(self._ledger) - spared_claims:
            claim.free()

    def _evict(self) -> None:
        while len(self._cache) > self._capacity:
            del self._cache[next(iter(self._cache))]

    def _move_workspace(self, workspace: Tensor | None) -> None:
        self._workspace = workspace
        for static in self._statics:
            if static._scratch is not None:
                static._capture = None  # to be recorded again at its next call

    def _workspace_for(self, spec: TensorSpec | None) -> Tensor | None:
        if spec is None:
            return None
        transfers = self._device.transfers
        whole = self.workspace(transfers.nbytes(spec))
        return tensor_for(whole._claim, 0, transfers.device_spec(spec))

    def _current_stream(self, scratch: TensorSpec | None) -> "Stream":
        """The stream for a call that needs this scratch memory."""
        if self._closed:
            self._check_open()
        if not self._calls:
            return self._stream
        if scratch is not None and any(call.workspace is not None for call in self._calls):
            raise RuntimeError(
                "An operator that uses the workspace cannot call another that does, which would "
                "overwrite it. Give one of them tensors of its own."
            )
        return self._calls[-1].stream

    def _setup_stream(self) -> "Stream":
        """A stream that is not being captured."""
        return self._stream if self._stream._timeline.captured is None else self._device.stream()

    def _run(
        self, prepared: Prepared, stream: "Stream", inputs: Sequence[Tensor], out: Any, scratch: Any
    ) -> None:
        call = OperatorCall(stream, prepared.weights, out, prepared.kernels, scratch)
        caller = stream._context.caller
        outer, caller.timeline = caller.timeline, stream._timeline
        self._calls.append(call)
        try:
            prepared.operator.run(call, *inputs)
        finally:
            caller.timeline = outer
            self._calls.pop()

    def _entered(self, tree: Any, purpose: str) -> Any:
        for tensor in Flat(tree, "tree").arrays:
            self._ledger[tensor._claim] = purpose, tensor.nbytes
        return tree

    def _check_open(self, purpose: object = "") -> None:
        self._stream._context.check_open()
        if self._closed:
            raise ClosedError("The stream resource is closed. stream.resource gives a new one.")
        if not isinstance(purpose, str):
            raise TypeError(f"purpose must be a name, such as 'weights', not {purpose!r}.")


def _shape_and_dtype(example: Any) -> tuple[Any, Any]:
    spec = TensorSpec.of(example)
    return spec.shape, spec.dtype

"""The stream resource, and the operators that it builds and caches."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

from hal._checks import check_count
from hal._facade import inner_of
from hal.device.device import Device
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.engine.spec import TensorSpec
from hal.errors import OutOfMemoryError
from hal.operators.built import Build, DynamicOperator, Prepared, StaticBuild, StaticOperator
from hal.operators.content import Content
from hal.operators.holdings import Holdings, check_purpose, refuse_in_callback

_Built = TypeVar("_Built", StaticOperator, DynamicOperator)
#: An operator's content, and its inputs' specs if it is static.
_Key: TypeAlias = tuple[Hashable, tuple[TensorSpec, ...] | None]


@dataclass(slots=True)
class OperatorCall:
    """What `Operator.run` works with."""

    #: Where its commands go, including those that are given no stream.
    stream: Stream
    #: Where to build the operators that it calls.
    resource: "StreamResource"
    #: What `Operator.weights` returned, as tensors, and what `Operator.kernels` did.
    weights: Any
    kernels: Any
    #: The tensors to fill, in the tree that `Operator.outputs` returned.
    out: Any
    #: Scratch memory of the spec that `Operator.workspace` gave. Other operators overwrite it.
    workspace: Any


class Operator:
    """The base of a step of a model. A `StreamResource` builds it and caches it.

    The cache takes two operators for the same one if they have the same class and equal attributes.
    So everything that an operator depends on must be in its attributes.
    """

    def weights(self) -> Any:
        """A tree of arrays, which is put on the device once."""
        return None

    def kernels(self, device: Device) -> Any:
        """Its kernels, in any form. Called once."""
        return None

    def outputs(self, *inputs: TensorSpec) -> Any:
        """A `TensorSpec`, or a tree of them, for its results."""
        raise NotImplementedError(f"{type(self).__name__} must define outputs().")

    def workspace(self, *inputs: TensorSpec) -> TensorSpec | None:
        """The scratch memory that it needs, if any."""
        return None

    def run(self, call: OperatorCall, *inputs: Tensor) -> None:
        """Queue the commands that fill `call.out`."""
        raise NotImplementedError(f"{type(self).__name__} must define run().")

    def __repr__(self) -> str:
        return f"<hal.Operator {type(self).__name__}>"


class StreamResource:
    """`Stream.resource`: scratch memory, weights and built operators for one stream.

    Thread-safe: builds and operator calls run one at a time. A host callback may read its state,
    but cannot build, call, allocate or close.
    """

    def __init__(self, device: Device, stream: Stream) -> None:
        self._holdings = Holdings(device, stream)
        #: Both kinds of operator, least recently asked for first.
        self._cache: dict[_Key, Any] = {}
        self._capacity = 64
        #: These include the evicted ones that someone still holds.
        self._prepared = weakref.WeakValueDictionary[Hashable, Prepared]()

    @property
    def stream(self) -> Stream:
        return self._holdings.stream

    # Memory

    @property
    def current_workspace(self) -> Tensor | None:
        """The whole workspace, as uint8, or None if there is none yet."""
        return self._holdings.live_workspace()

    def workspace(self, nbytes: int, purpose: str | None = None) -> Tensor:
        """Return the workspace, first replacing it with a larger one of zeros if it is too small.

        Replacing it does not wait, and queued work keeps the old one. In `report`, the workspace
        counts towards the last `purpose` that was given, or else towards "workspace".
        """
        nbytes = check_count("nbytes", nbytes)
        if purpose is not None:
            check_purpose(purpose)
        with self._holdings.turn():
            return self._holdings.workspace_of(nbytes, purpose)

    def allocate(self, specs: Any, purpose: str) -> Any:
        """Like `Device.allocate`. `report` counts the result under `purpose`; `close` frees it."""
        with self._holdings.turn():
            return self._holdings.allocate(specs, purpose)

    def put(self, tree: Any, purpose: str = "weights", *, keep_order: bool = False) -> Any:
        """Like `Device.put`. `report` counts the result under `purpose`; `close` frees it."""
        with self._holdings.turn():
            return self._holdings.put(tree, purpose, keep_order)

    def report(self) -> dict[str, int]:
        """The bytes of its live tensors, by purpose."""
        return self._holdings.report()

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
        """Return the operator built for inputs of fixed specs, from the cache if it is there.

        Each input is a `TensorSpec`, or an array or a tensor whose spec is taken.
        """
        specs = self._specs_of(inputs)

        def build(prepared: Prepared) -> StaticOperator:
            return StaticOperator(StaticBuild(self._holdings, prepared, specs))

        return self._build(operator, specs, build)

    def build_dynamic(self, operator: Operator) -> DynamicOperator:
        """Return the operator for inputs of any shape, from the cache or new."""
        holdings = self._holdings
        return self._build(operator, None, lambda each: DynamicOperator(Build(holdings, each)))

    def find_static(self, operator: Operator, *inputs: Any) -> StaticOperator | None:
        """Like `build_static`, but None if it is not in the cache."""
        key = Content(operator, Operator).key, self._specs_of(inputs)
        found: StaticOperator | None = self._find(key)
        return found

    def find_dynamic(self, operator: Operator) -> DynamicOperator | None:
        """Like `build_dynamic`, but None if it is not in the cache."""
        found: DynamicOperator | None = self._find((Content(operator, Operator).key, None))
        return found

    def close(self) -> None:
        """Free its tensors and its operators. Work that is already queued is not affected."""
        refuse_in_callback()
        holdings, queue = self._holdings, inner_of(self.stream)
        with holdings.lock:
            holdings.is_closed, holdings.workspace = True, None
            if queue.resource is self:
                queue.resource = None
            self._evict(0)
            for prepared in list(self._prepared.values()):
                prepared.kernels = None
            holdings.discard(set(), set())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        holdings = self._holdings
        state = "closed" if holdings.is_closed else f"{len(self._cache)} operators, {self.report()}"
        return f"<hal.StreamResource on {holdings.device.info.id}: {state}>"

    def _specs_of(self, inputs: Sequence[Any]) -> tuple[TensorSpec, ...]:
        transfers = self._holdings.device.transfers
        return tuple(transfers.device_spec(_input_spec(each)) for each in inputs)

    def _find(self, key: _Key) -> Any:
        inner_of(self._holdings.device).check_open()
        self._holdings.check_open()
        with self._holdings.tables:
            built = self._cache.pop(key, None)
            if built is None or _any_freed(inner_of(built).storages):
                return None
            self._cache[key] = built
            return built

    def _build(
        self,
        operator: Operator,
        specs: tuple[TensorSpec, ...] | None,
        build: Callable[[Prepared], _Built],
    ) -> _Built:
        content = Content(operator, Operator)

        def attempt() -> _Built:
            with self._undone_on_failure():
                prepared = self._prepared.get(content.key)
                if prepared is None or _any_freed(prepared.storages):
                    weights = self.put(arrays := operator.weights())
                    frozen = content.frozen(arrays)
                    kernels = frozen.kernels(self._holdings.device)
                    prepared = Prepared(frozen, weights, kernels, self._new_call)
                    self._prepared[content.key] = prepared
                return build(prepared)

        with self._holdings.turn():
            built: _Built | None = self._find((content.key, specs))
            if built is None:
                try:
                    built = attempt()
                except OutOfMemoryError:
                    if not self._cache:
                        raise
                    self._evict(0)
                built = built or attempt()
                with self._holdings.tables:
                    self._cache[content.key, specs] = built
                self._evict(self._capacity)
            return built

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Free what a failed build made, which the error's traceback would keep alive."""
        holdings = self._holdings
        storages, statics = weakref.WeakSet(holdings.ledger), weakref.WeakSet(holdings.statics)
        contents, workspace = set(self._prepared), holdings.workspace
        try:
            yield
        except BaseException:
            for content in set(self._prepared) - contents:
                self._prepared.pop(content, None)
            if holdings.workspace is not workspace:
                holdings.move_workspace(workspace)
            holdings.discard(set(storages), set(statics))
            raise

    def _new_call(self, stream: Stream, *fields: Any) -> OperatorCall:
        return OperatorCall(stream, self, *fields)

    def _evict(self, keep: int) -> None:
        with self._holdings.tables:
            for _ in range(len(self._cache) - keep):
                del self._cache[next(iter(self._cache))]


def _any_freed(storages: Sequence[Any]) -> bool:
    return any(each.freed for each in storages)


def _input_spec(example: Any) -> TensorSpec:
    """A tensor's order counts, since it is copied as it lies. An array takes the device's."""
    spec = TensorSpec.of(example)
    if isinstance(example, TensorSpec):
        return spec
    return TensorSpec(
        spec.shape, spec.dtype, order=spec.order if isinstance(example, Tensor) else None
    )

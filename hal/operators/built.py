"""Operators that have been built for a stream."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hal._facade import Facade, inner_of
from hal.device.stream import Capture, Stream
from hal.device.tensor import Tensor
from hal.engine.arranged import empty_bounded
from hal.engine.checks import device_dtype
from hal.engine.queue import Queue, queue_for
from hal.engine.spec import TensorSpec
from hal.engine.storage import View, new_view, view_of
from hal.operators.holdings import Holdings
from hal.transfer.copying import copy, need_host
from hal.transfer.getting import read
from hal.transfer.matching import flatten
from hal.transfer.putting import duplicate, write
from hal.tree.arrays import as_numpy
from hal.tree.flatten import Flat
from hal.tree.nodes import matching_leaves


class Prepared:
    """An operator with its weights and kernels, which its builds for every shape share."""

    def __init__(self, operator: Any, weights: Any, kernels: Any, call: Callable[..., Any]) -> None:
        self.operator = operator
        self.weights = weights
        self.kernels = kernels
        #: Makes an `OperatorCall` from a stream, and then the weights and the rest of its fields.
        self.new_call = call
        self.storages = [view.storage for view in flatten(weights, "weights").arrays]

    def outputs(self, specs: Sequence[TensorSpec]) -> Any:
        outputs = self.operator.outputs(*specs)
        if type(outputs) is not TensorSpec:
            flat = Flat(outputs, "outputs()")
            if any(value is not None for value in flat.values):
                raise self.wrong("outputs", "a TensorSpec, or a tree of them", outputs)
        return outputs

    def workspace(self, specs: Sequence[TensorSpec]) -> TensorSpec | None:
        spec = self.operator.workspace(*specs)
        if spec is not None and not isinstance(spec, TensorSpec):
            raise self.wrong("workspace", "a TensorSpec or None", spec)
        return spec

    def wrong(self, method: str, wanted: str, found: Any) -> TypeError:
        name = type(self.operator).__name__
        return TypeError(f"{name}.{method}() returned {found!r}, but must return {wanted}.")


class Build:
    """What is behind a built operator."""

    def __init__(self, holdings: Holdings, prepared: Prepared) -> None:
        self.holdings = holdings
        self.prepared = prepared
        #: Of the tensors that it cannot work without.
        self.storages = list(prepared.storages)
        #: True also if an operator that it calls does.
        self.uses_workspace = False

    def run(
        self, stream: Stream, inputs: Sequence[Tensor], out: Any, scratch: Tensor | None
    ) -> None:
        prepared, running, queue = self.prepared, self.holdings.running, inner_of(stream)
        if scratch is not None:
            empty_bounded(queue, inner_of(scratch))
        call = prepared.new_call(stream, prepared.weights, prepared.kernels, out, scratch)
        caller = queue.engine.caller
        outer, depth = (caller.queue, caller.owner), len(running)
        try:
            caller.queue, caller.owner = queue, stream
            running.append((self, scratch))
            result = prepared.operator.run(call, *inputs)
        finally:
            caller.queue, caller.owner = outer
            del running[depth:]
        if result is not None and result is not call.out:
            raise prepared.wrong("run", "nothing: it fills call.out", result)


class StaticBuild(Build):
    def __init__(
        self, holdings: Holdings, prepared: Prepared, specs: tuple[TensorSpec, ...]
    ) -> None:
        super().__init__(holdings, prepared)
        self.output_specs, self._scratch = prepared.outputs(specs), prepared.workspace(specs)
        self.inputs: tuple[Tensor, ...] = holdings.allocate(specs, "inputs")
        self.outputs = holdings.allocate(self.output_specs, "outputs")
        own = flatten((self.inputs, self.outputs), "outputs").arrays
        self.storages += [view.storage for view in own]
        self.input_views = list(map(inner_of, self.inputs))
        self.input_storages = {view.storage for view in self.input_views}
        #: If that is all that it has, and is in C order.
        self.output_view = view_of(self.outputs) if own and own[-1].is_plain() else None
        self.uses_workspace = self._scratch is not None
        self.capture: Capture | None = None
        holdings.statics.add(self)
        self.record()

    def record(self) -> Capture:
        # On a stream of its own, so that no other thread's commands are caught in it.
        holdings = self.holdings
        workspace, stream = holdings.workspace_for(self._scratch), holdings.device.stream()
        inner_of(stream).resource = inner_of(holdings.stream).resource
        with stream.capture() as capture:
            _empty_bounded(inner_of(stream), self.outputs)
            self.run(stream, self.inputs, self.outputs, workspace)
        self.capture = capture
        return capture


_Build = TypeVar("_Build", bound=Build)


class _Built(Facade[_Build]):
    def __init__(self, build: _Build) -> None:
        self._inner = build

    @property
    def weights(self) -> Any:
        """Its weights, as tensors."""
        return self._inner.prepared.weights

    def __repr__(self) -> str:
        return f"<hal.{type(self).__name__} {type(self._inner.prepared.operator).__name__}>"


class StaticOperator(_Built[StaticBuild]):
    """An operator for inputs of fixed specs, which is recorded once and then replayed.

    The recording works on its own `inputs` and `outputs`. A call copies other tensors in and out.
    """

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._inner.inputs

    @property
    def outputs(self) -> Any:
        return self._inner.outputs

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Queue it on arrays or tensors. Return new tensors, or `out`, which may be `outputs`."""
        build = self._inner
        holdings, own = build.holdings, build.output_view
        with holdings.turn():
            stream = holdings.stream_for_call(build.uses_workspace)
            queue = inner_of(stream)
            if len(inputs) != len(build.inputs):
                wanted = len(build.inputs)
                raise TypeError(f"{self!r} was built for {wanted} inputs, not {len(inputs)}.")
            if out is None and own is not None:
                view = new_view(queue.engine, own.dtype, own.shape, own.storage.kind)
                out = Tensor(holdings.device, view)
            elif out is not build.outputs:
                out = _outputs_for(holdings, stream, build.output_specs, own, out)
            self._take(queue, inputs)
            inner_of(build.capture or build.record()).replay(queue)
            if out is build.outputs:
                return out
            if own is None:
                return holdings.device.put(build.outputs, out, stream=stream)
            copy(queue, own, inner_of(out))
            return out

    def _take(self, queue: Queue, inputs: tuple[Any, ...]) -> None:
        build, pairs = self._inner, []
        for index, mine in enumerate(build.input_views):
            leaf: Any = view_of(inputs[index]) or _as_array(index, inputs[index])
            if leaf is mine:
                continue
            if isinstance(leaf, View):
                if need_host(leaf, mine):
                    leaf = read(queue_for(leaf.storage.engine, None), leaf.kept("device"))
                elif leaf.storage in build.input_storages:  # which is about to be overwritten
                    leaf = duplicate(queue, leaf)
            if not (leaf.dtype is mine.dtype or device_dtype(leaf.dtype) == mine.dtype) or not (
                mine.fits(leaf.shape)
            ):
                raise ValueError(
                    f"Input {index} is {leaf.dtype} {leaf.shape}, but {self!r} was built for "
                    f"{mine.dtype} {mine.spec().shape}. Build it for that, or build it dynamic."
                )
            pairs.append((mine, leaf))
        for mine, leaf in pairs:
            if isinstance(leaf, View):
                copy(queue, leaf, mine)
            else:
                write(queue, mine, leaf)


class DynamicOperator(_Built[Build]):
    """An operator whose outputs and workspace are worked out for each call."""

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Queue it on arrays or tensors. Return new tensors, or `out`."""
        build = self._inner
        holdings, prepared, device = build.holdings, build.prepared, build.holdings.device
        with holdings.turn():
            stream = holdings.stream_for_call(False)
            tensors = [
                each if isinstance(each, Tensor) else device.put(_as_array(i, each), stream=stream)
                for i, each in enumerate(inputs)
            ]
            specs = [tensor.spec for tensor in tensors]
            scratch = prepared.workspace(specs)
            holdings.stream_for_call(scratch is not None)
            results = _outputs_for(holdings, stream, prepared.outputs(specs), None, out)
            if out is not None or inner_of(stream).timeline.captured is not None:
                _empty_bounded(inner_of(stream), results)
            build.run(stream, tensors, results, holdings.workspace_for(scratch))
            return results


def _outputs_for(
    holdings: Holdings, stream: Stream, specs: Any, like: View | None, out: Any
) -> Any:
    """Return new tensors of these specs, which `like` has if it is given, or check `out`."""
    device, view = holdings.device, view_of(out)
    if out is None:
        return device.allocate(specs, stream=stream)
    if like and view and view.is_plain() and (view.shape, view.dtype) == (like.shape, like.dtype):
        view.span_on(inner_of(device))
        return out
    wanted, given = Flat(specs, "outputs()"), Flat(out, "out")
    leaves = given.leaf_indices()
    for spec, at in zip(wanted.arrays, matching_leaves(wanted.node, given.node, "out")):
        index = leaves[at]
        tensor, spec = given.arrays[index], device.transfers.device_spec(spec)
        found = tensor.spec if isinstance(tensor, Tensor) else None
        if found != TensorSpec(
            spec.shape, spec.dtype, found.kind if found else "device", spec.order
        ):
            raise ValueError(f"{given.path(index)} must be a tensor of {spec}, but is {tensor!r}.")
        inner_of(tensor).span_on(inner_of(device))
    return out


def _empty_bounded(queue: Queue, tree: Any) -> None:
    """A kernel may count on bounded sizes that start at 0, as those of new tensors do."""
    for view in flatten(tree, "out").arrays:
        empty_bounded(queue, view)


def _as_array(index: int, given: Any) -> Any:
    if (array := as_numpy(given, {})) is None:
        raise TypeError(f"Input {index} must be an array or a Tensor, not {type(given).__name__}.")
    return array

"""`OnnxModel`."""

import concurrent.futures
import copy
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hal._checks import check_timeout, did_you_mean
from hal.contrib.onnx.runs import Run
from hal.contrib.onnx.session import STRINGS, Session, has_strings, signature_of, unpack_strings
from hal.contrib.onnx.specs import OnnxSpec, as_argument, as_array, check_shape, spec_from
from hal.engine.checks import as_shape
from hal.errors import ClosedError, NotFoundError, RemoteError
from hal.ipc.client.worker import Worker, spawn
from hal.ipc.wire.exceptions import as_own
from hal.shared.arrays import shared_array
from hal.tree.arrays import Array, Shape

if TYPE_CHECKING:
    from hal.ipc.client.stats import Stats

_MOST_REMEMBERED_SHAPES = 1024


class OnnxModel:
    """An ONNX Runtime model, from a path or from bytes.

    If it is `isolated`, it runs in a worker: a crash costs that run, and the next reloads the
    model. `options` has attributes of `onnxruntime.SessionOptions`, and config entries, whose names
    have a dot. At least one of `providers` must load. `call_timeout`, `replicas` and `max_queued`
    are the worker's. `run` and `submit` are thread-safe; the steps, from `input` to `output`, are
    for one thread.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        isolated: bool = True,
        *,
        providers: Sequence[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        call_timeout: float | None = None,
        replicas: int | None = None,
        max_queued: int | None = None,
    ) -> None:
        if not isinstance(isolated, bool):
            raise TypeError(f"isolated must be True or False, not {isolated!r}.")
        if not isinstance(options, Mapping | None):
            raise TypeError(
                f"options must be a dict of SessionOptions' attributes, not {options!r}."
            )
        if call_timeout is not None and not isolated:
            raise ValueError("Only an isolated model can be stopped by call_timeout.")
        if (replicas, max_queued) != (None, None) and not isolated:
            raise ValueError("Only an isolated model can have replicas or max_queued.")
        source, self._label = _source_of(model)
        providers = [providers] if isinstance(providers, str) else providers
        arguments = source, self._label, providers, dict(options or {})
        self._worker: Worker | None = None
        self._session: Any = None
        self._thread: concurrent.futures.ThreadPoolExecutor | None = None
        if isolated:
            try:
                self._worker = spawn(
                    Session,
                    arguments,
                    call_timeout=call_timeout,
                    restart=True,
                    replicas=replicas,
                    max_queued=max_queued,
                )
            except RemoteError as error:
                raise as_own(error) from None
        else:
            self._session = Session(*arguments)
            self._thread = concurrent.futures.ThreadPoolExecutor(1, "hal-onnx")
        self._call: Callable[..., Any] = self._worker.call if self._worker else self._call_here
        description = self._call("describe")
        self._signature = signature_of(description)
        self._inputs, self._defaulted, self._outputs = (
            {name: spec_from(name, *rest) for name, *rest in group} for group in description
        )
        self._with_strings = {n for n, spec in self._outputs.items() if has_strings(spec.type)}
        #: Each input's name, dtype and shape that have passed the checks as they were.
        self._passed: set[tuple[str, np.dtype[Any], Shape]] = set()
        self._is_closed = False
        self._reset_steps()

    def _reset_steps(self) -> None:
        self._buffers: dict[str, Array] = {}
        self._pending: concurrent.futures.Future[Any] | None = None
        self._results: dict[str, Any] | None = None
        self._last_error: BaseException | None = None
        #: What the last `forward` raised.
        self._failure: BaseException | None = None

    @property
    def input_names(self) -> list[str]:
        return list(self._inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._outputs)

    @property
    def input_specs(self) -> Mapping[str, OnnxSpec]:
        return MappingProxyType(self._inputs)

    @property
    def output_specs(self) -> Mapping[str, OnnxSpec]:
        return MappingProxyType(self._outputs)

    @property
    def providers(self) -> list[str]:
        """The execution providers in use, best first. Asking may wait for a run to finish."""
        self._check_open()
        return list(self._call("providers"))

    @property
    def last_error(self) -> BaseException | None:
        """What the last `run` or `forward` that has ended raised, or None."""
        if self._pending is not None and self._pending.done():
            self._collect()
        return self._last_error

    @property
    def pid(self) -> int:
        """The id of the process that runs it. It changes after a crash."""
        return os.getpid() if self._worker is None else self._worker.pid

    @property
    def pids(self) -> list[int]:
        """The id of each replica's process."""
        return [os.getpid()] if self._worker is None else self._worker.pids

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the outputs by name: all of them, or those that are asked for."""
        try:
            method, arguments, names = self._request(feeds, outputs)
            results = self._named(method, self._call(method, *arguments), names)
        except Exception as error:
            self._note(error)
            raise
        self._note(None)
        return results

    def submit(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> "concurrent.futures.Future[dict[str, Any]]":
        """Like `run`, but return a future, which can be awaited, once the inputs are copied."""
        method, arguments, names = self._request(feeds, outputs)
        if self._worker is None:
            arguments = copy.deepcopy(arguments)
        return Run(
            self._submit(method, arguments), functools.partial(self._named, method, names=names)
        )

    def with_timeout(self, call_timeout: float | None) -> Self:
        """Return the same model, but with another `call_timeout`.

        The result has its own state for `input`, `forward`, `wait` and `output`.
        """
        worker, twin = self._isolated("be stopped by call_timeout"), copy.copy(self)
        twin._worker = worker = worker.with_timeout(call_timeout)  # noqa: SLF001
        twin._call = worker.call  # noqa: SLF001
        twin._reset_steps()  # noqa: SLF001
        return twin

    def ping(self, timeout: float | None = 5.0) -> float:
        """Check that an isolated model's process is alive, as `Worker.ping` does."""
        return self._isolated("be pinged").ping(timeout)

    def stats(self) -> "Stats":
        """Return an isolated model's counts and latencies, as `Worker.stats` does."""
        return self._isolated("have statistics").stats()

    def input(self, name: str, shape: int | Shape | None = None) -> Array:
        """Return the array that `forward` will read, to be filled in place. It starts as zeros.

        A size that may change needs `shape`. Another shape gives a new array. Do not write to it
        between `forward` and `wait`; asking for it again waits.
        """
        spec, array = self._input_spec(name), self._buffers.get(name)
        if spec.dtype is None:
            raise TypeError(f"Input {name!r} is a {spec.type}, which only run() can take.")
        if shape is not None:
            check_shape(spec, sizes := as_shape(shape))
        elif array is not None:
            sizes = array.shape
        elif len(sizes := tuple(n for n in spec.shape if isinstance(n, int))) < len(spec.shape):
            raise ValueError(f"Input {name!r} has the open shape {spec.shape}. Pass shape=.")
        self._settle(math.inf)
        if array is None or array.shape != sizes:
            if spec.type == STRINGS:
                array = np.full(sizes, "", object)
            else:
                array = (np.zeros if self._worker is None else shared_array)(sizes, spec.dtype)
            self._buffers[name] = array
        return array

    def write(self, name: str, value: Any) -> None:
        """Copy a value into an input, which takes its shape."""
        spec = self._input_spec(name)
        array = value if spec.dtype is None else as_array(spec, value)
        self.input(name, np.shape(array) if spec.dtype else None)[...] = array

    def forward(self) -> None:
        """Start a run on the inputs as they are, after any earlier one, and do not wait for it."""
        self._settle(math.inf)
        self._results = None
        try:
            method, arguments, names = self._request(self._buffers, None)
            self._pending = self._submit(method, arguments)
        except Exception as error:
            self._last_error = self._failure = error
            raise
        self._name_results = functools.partial(self._named, method, names=names)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for `forward`, and raise what it did, or TimeoutError after `timeout` seconds."""
        self._settle(check_timeout("timeout", timeout))
        if self._failure is not None:
            raise self._failure

    def output(self, name: str) -> Any:
        """Wait for `forward`, and return an output. It is the caller's to keep."""
        _check_known("output", [name], self._outputs)
        self.wait()
        if self._results is None:
            raise RuntimeError(f"There is no output {name!r} yet. Call forward() first.")
        return self._results[name]

    def close(self, timeout: float | None = None) -> None:
        """Finish what has been started, and unload the model. Outputs stay valid.

        After `timeout` seconds, an isolated model's process is killed.
        """
        self._is_closed = True
        if self._worker is not None:
            self._worker.close(timeout)
        if self._thread is not None:
            self._thread.shutdown()
        self._session, self._buffers = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._worker is not None:
            self._worker.__exit__(*exception)
        self.close()

    def __repr__(self) -> str:
        ends = f"{', '.join(self._inputs)} -> {', '.join(self._outputs)}"
        return f"<hal.OnnxModel {ends}, {'closed' if self._is_closed else f'pid {self.pid}'}>"

    def _note(self, error: BaseException | None) -> None:
        if self._pending is not None and self._pending.done():
            self._collect()  # which ended earlier
        self._last_error = error

    def _isolated(self, what: str) -> Worker:
        self._check_open()
        if self._worker is None:
            raise ValueError(f"Only an isolated model can {what}.")
        return self._worker

    def _submit(self, method: str, arguments: Sequence[Any]) -> "concurrent.futures.Future[Any]":
        if self._worker is not None:
            return self._worker.submit(method, *arguments)
        assert self._thread is not None
        return self._thread.submit(self._call, method, *arguments)

    def _call_here(self, method: str, *arguments: Any) -> Any:
        return getattr(self._session, method)(*arguments)

    def _input_spec(self, name: str) -> OnnxSpec:
        self._check_open()
        if (spec := self._inputs.get(name) or self._defaulted.get(name)) is None:
            _check_known("input", [name], self._inputs)
        assert spec is not None
        return spec

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"{self._label} has been closed. Load it again.")

    def _request(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None
    ) -> tuple[str, Sequence[Any], Iterable[str]]:
        """Check a run. Return the session's method, its arguments, and the outputs' names."""
        self._check_open()
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(
                f"feeds must be a dict of {self.input_names}, not {type(feeds).__name__}."
            )
        checked = {name: self._checked(name, value) for name, value in feeds.items()}
        if outputs is None and checked.keys() == self._inputs.keys():
            return "run_all", [self._signature, *map(checked.get, self._inputs)], self._outputs
        for name, spec in self._inputs.items():
            if name not in checked and not spec.type.startswith("optional"):
                raise ValueError(f"Input {name!r} is missing. The model takes {self.input_names}.")
        names = [outputs] if isinstance(outputs, str) else list(outputs or self._outputs)
        _check_known("output", names, self._outputs)
        return "run", (self._signature, checked, names), names

    def _checked(self, name: str, value: Any) -> Any:
        if type(value) is not np.ndarray:
            return as_argument(self._input_spec(name), value)
        if (key := (name, value.dtype, value.shape)) in self._passed:
            return value
        if (argument := as_argument(self._input_spec(name), value)) is value or (
            type(argument) is np.ndarray and argument.dtype == value.dtype
        ):
            if len(self._passed) > _MOST_REMEMBERED_SHAPES:
                self._passed.clear()
            self._passed.add(key)
        return argument

    def _named(self, method: str, results: Any, names: Iterable[str]) -> dict[str, Any]:
        is_bare = method == "run_all" and len(self._outputs) == 1
        named = dict(zip(names, (results,) if is_bare else results))
        for name in self._with_strings:
            if name in named:
                named[name] = unpack_strings(named[name])
        return named

    def _settle(self, timeout: float) -> None:
        if self._pending is not None:
            limit = None if timeout == math.inf else timeout
            if not concurrent.futures.wait([self._pending], limit).done:
                raise TimeoutError(f"{self._label} did not finish in {timeout:g} s. It runs on.")
            self._collect()

    def _collect(self) -> None:
        if (pending := self._pending) is None:
            return
        self._last_error = self._failure = pending.exception()
        if self._failure is None:
            self._results = self._name_results(pending.result())
        self._pending = None


def _source_of(model: Any) -> tuple[str | bytes, str]:
    """Return what a session loads, and what messages call it."""
    if isinstance(model, bytes | bytearray | memoryview):
        return (data := bytes(model)), f"The model of {len(data):,} bytes"
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"OnnxModel takes a path or bytes, not {type(model).__name__}.")
    path = os.path.abspath(os.path.expanduser(os.fsdecode(model)))
    if not os.path.isfile(path):
        found = (
            "is a folder. Name the .onnx file in it" if os.path.isdir(path) else "does not exist"
        )
        raise NotFoundError(f"The model {path} {found}.")
    return path, f"The model {path}"


def _check_known(noun: str, names: Iterable[str], known: Mapping[str, OnnxSpec]) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(str(name), known) or f"It has {list(known)}."
            raise ValueError(f"The model has no {noun} {name!r}. {hint}")

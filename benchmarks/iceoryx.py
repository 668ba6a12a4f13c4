"""Echoes of an array, or a dict of them, over iceoryx2: publish-subscribe each way.

The server uses the argument in place, which spares it a copy: unlike a plughal worker, it could not
keep it. Each side either waits for an event, or polls as plughal does.
"""

import contextlib
import ctypes
import math
import os
import pickle
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import iceoryx2 as iox
import numpy as np

from benchmarks.echoes import Echo, Mirror, server

_HEADER_BYTES = 1024
#: A side that polled for ever would take a core from the other contenders.
_POLL_SECONDS = 500e-6


class _Layout:
    def __init__(self, payload: Any) -> None:
        self.keys = list(payload) if isinstance(payload, dict) else None
        self.specs = []
        self.nbytes = 0
        for array in self.leaves(payload):
            self.specs.append((array.shape, array.dtype, self.nbytes))
            self.nbytes += array.nbytes

    def leaves(self, payload: Any) -> Any:
        return (payload,) if self.keys is None else payload.values()

    def tree(self, leaves: list[np.ndarray]) -> Any:
        return leaves[0] if self.keys is None else dict(zip(self.keys, leaves))

    def views(self, buffer: Any) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, buffer, at) for shape, dtype, at in self.specs]

    def write(self, views: list[np.ndarray], payload: Any) -> None:
        for view, array in zip(views, self.leaves(payload)):
            view[...] = array

    def copy(self, views: list[np.ndarray]) -> Any:
        return self.tree([view.copy() for view in views])


class _Port:
    def __init__(self, name: str, sends: str, receives: str, nbytes: int) -> None:
        iox.set_log_level(iox.LogLevel.Error)
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self.node = builder.create(iox.ServiceType.Ipc)

        def service(topic: str) -> Any:
            return self.node.service_builder(iox.ServiceName.new(f"{name}/{topic}"))

        def samples(topic: str) -> Any:
            builder = service(topic).publish_subscribe(iox.Slice[ctypes.c_uint8])
            builder = builder.max_publishers(1).max_subscribers(1).history_size(0)
            builder = builder.subscriber_max_buffer_size(1).subscriber_max_borrowed_samples(1)
            return builder.payload_alignment(iox.Alignment.new(64)).open_or_create()

        builder = samples(sends).publisher_builder().initial_max_slice_len(nbytes)
        self.publisher = builder.max_loaned_samples(1).create()
        self.subscriber = samples(receives).subscriber_builder().create()
        self.notifier = service(sends).event().open_or_create().notifier_builder().create()
        self.listener = service(receives).event().open_or_create().listener_builder().create()
        self.nbytes = nbytes
        self._mapped: dict[int, Any] = {}
        self._sent_at = 0.0

    def over(self, buffer: np.ndarray) -> Any:
        return buffer

    def contents(self, sample: Any) -> Any:
        address = sample.payload_ptr
        if address not in self._mapped:
            raw = (ctypes.c_uint8 * self.nbytes).from_address(address)
            self._mapped[address] = self.over(np.frombuffer(raw, np.uint8))
        return self._mapped[address]

    def send(self, payload: Any) -> None:
        sample = self.publisher.loan_slice_uninit(self.nbytes)
        self.write(self.contents(sample), payload)
        sample.assume_init().send()
        self.notifier.notify()

    def receive(self) -> Any:
        while True:
            self.listener.blocking_wait()
            if (sample := self.subscriber.receive()) is not None:
                return sample

    def send_to_poller(self, payload: Any) -> None:
        sample = self.publisher.loan_slice_uninit(self.nbytes)
        self.write(self.contents(sample), payload)
        previous, self._sent_at = self._sent_at, perf_counter()
        sample.assume_init().send()
        # The peer began to poll after our previous message, so until then it cannot be asleep.
        if perf_counter() > previous + _POLL_SECONDS:
            self.notifier.notify()

    def poll(self) -> Any:
        receive, end = self.subscriber.receive, perf_counter() + _POLL_SECONDS
        while True:
            is_late = perf_counter() > end
            if (sample := receive()) is not None:
                return sample
            if is_late:
                self.listener.blocking_wait()

    def ends(self, polls: bool) -> tuple[Any, Any]:
        return (self.send_to_poller, self.poll) if polls else (self.send, self.receive)

    def write(self, contents: Any, payload: Any) -> None:
        raise NotImplementedError

    def read(self, contents: Any, copy: bool) -> Any:
        raise NotImplementedError


class _FixedPort(_Port):
    """Both sides are told the layout in advance, and can send nothing else."""

    def __init__(self, name: str, sends: str, receives: str, layout: _Layout) -> None:
        super().__init__(name, sends, receives, layout.nbytes)
        self.layout = layout

    def over(self, buffer: np.ndarray) -> Any:
        return self.layout.views(buffer)

    def write(self, contents: Any, payload: Any) -> None:
        self.layout.write(contents, payload)

    def read(self, contents: Any, copy: bool) -> Any:
        return self.layout.copy(contents) if copy else self.layout.tree(contents)


class _DescribedPort(_Port):
    """Each message starts with its keys, shapes and dtypes, as plughal's do."""

    def __init__(self, name: str, sends: str, receives: str, layout: _Layout) -> None:
        super().__init__(name, sends, receives, _HEADER_BYTES + layout.nbytes)

    def write(self, contents: Any, payload: Any) -> None:
        keys = list(payload) if isinstance(payload, dict) else None
        specs, at = [], _HEADER_BYTES
        for array in (payload,) if keys is None else payload.values():
            specs.append((array.shape, array.dtype.char, at))
            np.ndarray(array.shape, array.dtype, contents, at)[...] = array
            at += math.ceil(array.nbytes / 64) * 64
        header = pickle.dumps((keys, specs), protocol=5)
        contents.data[: len(header)] = header

    def read(self, contents: Any, copy: bool) -> Any:
        keys, specs = pickle.loads(contents.data[:_HEADER_BYTES])
        arrays = [np.ndarray(shape, dtype, contents, at) for shape, dtype, at in specs]
        if copy:
            arrays = [array.copy() for array in arrays]
        return arrays[0] if keys is None else dict(zip(keys, arrays))


def _serve(pipe: Any, kind: Any, polls: bool, name: str, layout: _Layout) -> None:
    port, mirror = kind(name, "replies", "requests", layout), Mirror()
    send, receive = port.ends(polls)
    pipe.send("ready")
    while True:
        sample = receive()
        send(mirror.echo(port.read(port.contents(sample), copy=False)))
        sample.delete()


@contextlib.contextmanager
def way(payload: Any, is_fixed: bool, polls: bool) -> Iterator[Echo]:
    name, layout = f"plughal-benchmark-{os.urandom(6).hex()}", _Layout(payload)
    kind = _FixedPort if is_fixed else _DescribedPort
    port = kind(name, "requests", "replies", layout)
    send, receive = port.ends(polls)

    def echo(payload: Any) -> Any:
        send(payload)
        sample = receive()
        # A held sample would stay valid too, but holding more than a fixed few stops the service.
        result = port.read(port.contents(sample), copy=True)
        sample.delete()
        return result

    with server(_serve, kind, polls, name, layout):
        yield echo

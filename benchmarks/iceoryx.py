"""Echoes over iceoryx2: publish-subscribe each way, with an event to wake the other side."""

import contextlib
import ctypes
import math
import os
import pickle
from collections.abc import Iterator
from typing import Any

import iceoryx2 as iox
import numpy as np

from benchmarks.echoes import Echo, Layout, Mirror, server

_HEADER_BYTES = 1024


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

    def write(self, contents: Any, payload: Any) -> None:
        raise NotImplementedError

    def read(self, contents: Any, copy: bool) -> Any:
        raise NotImplementedError


class _FixedPort(_Port):
    """Both sides are told the layout in advance, and can send nothing else."""

    def __init__(self, name: str, sends: str, receives: str, layout: Layout) -> None:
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

    def __init__(self, name: str, sends: str, receives: str, layout: Layout) -> None:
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


def _serve(pipe: Any, kind: Any, name: str, layout: Layout) -> None:
    port, mirror = kind(name, "replies", "requests", layout), Mirror()
    pipe.send("ready")
    while True:
        sample = port.receive()
        port.send(mirror.echo(port.read(port.contents(sample), copy=False)))
        sample.delete()


@contextlib.contextmanager
def _echo(kind: Any, payload: Any) -> Iterator[Echo]:
    name, layout = f"plughal-benchmark-{os.urandom(6).hex()}", Layout(payload)
    port = kind(name, "requests", "replies", layout)

    def echo(payload: Any) -> Any:
        port.send(payload)
        sample = port.receive()
        # A held sample would stay valid too, but holding more than a fixed few stops the service.
        result = port.read(port.contents(sample), copy=True)
        sample.delete()
        return result

    with server(_serve, kind, name, layout):
        yield echo


def fixed(payload: Any) -> contextlib.AbstractContextManager[Echo]:
    return _echo(_FixedPort, payload)


def described(payload: Any) -> contextlib.AbstractContextManager[Echo]:
    return _echo(_DescribedPort, payload)

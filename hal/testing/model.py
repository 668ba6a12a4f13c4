"""Random programs, run on a device's streams and, in plain program order, on NumPy."""

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import numpy as np

from hal.device.device import Device
from hal.device.stream import Capture, Stream
from hal.device.tensor import Tensor
from hal.plugin import Kind
from hal.testing import kernels
from hal.tree.arrays import Array

_LENGTHS = (24, 64, 64, 300)
#: Large enough for a backend to run it in the background, and to stage it in pieces.
_LARGE_BYTES = 9 << 20
_DTYPES = ("u4", "u4", "u4", "u4", "u1", "u1", "u8")


class _Pair(NamedTuple):
    tensor: Tensor
    array: Array

    def through(self, view: Callable[[Any], Any]) -> "_Pair":
        return _Pair(view(self.tensor), view(self.array))


#: What a command that has been queued, or captured, does to the arrays.
_Effect = Callable[[], object]


class Program:
    """`run` raises AssertionError, with the steps so far, if the device and NumPy disagree."""

    def __init__(self, device: Device, seed: int, *, launches: bool, callbacks: bool) -> None:
        self._device = device
        self._chance = random.Random(seed)
        self._kernels = kernels.Kernels(device)
        self._streams = [device.stream() for _ in range(3)]
        self._may_be_large = seed % 5 == 0
        self._log: list[str] = []
        self._pairs = [self._new_pair(dtype, self._streams[0]) for dtype in _DTYPES]
        self._captures: list[tuple[Capture, list[_Effect]]] = []
        self._commands = [self._fill, self._copy, self._copy]
        self._commands += [self._add, self._add, self._step] * launches
        self._actions: dict[Callable[[Stream], None], int] = {
            self._command: 30,
            self._write: 5,
            self._read: 3,
            self._convert: 2,
            self._renew: 4,
            self._capture: 1,
            self._replay: 3,
            self._order: 2,
            self._call_back: 2 * callbacks,
        }

    def run(self, steps: int) -> None:
        actions, weights = list(self._actions), list(self._actions.values())
        for _ in range(steps):
            number = self._chance.randrange(len(self._streams))
            (action,) = self._chance.choices(actions, weights)
            self._log.append(f"{action.__name__[1:]} on stream {number}")
            action(self._streams[number])
        for pair in self._pairs:
            self._check(pair, None)

    def _new_pair(self, dtype: Any, stream: Stream) -> _Pair:
        length = self._chance.choice(_LENGTHS)
        if self._may_be_large and self._chance.random() < 0.3:
            length = _LARGE_BYTES // np.dtype(dtype).itemsize
        kind = self._chance.choice(get_args(Kind))
        return _Pair(
            self._device.zeros(length, dtype, kind, stream=stream), np.zeros(length, dtype)
        )

    def _parts(self, count: int, dtype: Any = None) -> list[_Pair]:
        """Views of one shape and dtype, often whole tensors, which may overlap or interleave."""
        chance = self._chance
        dtype = dtype or chance.choice(self._pairs).array.dtype
        pairs = chance.choices([pair for pair in self._pairs if pair.array.dtype == dtype], k=count)
        most = min(len(pair.array) for pair in pairs)
        if chance.random() < 0.3:
            shape = chance.randint(1, 3), chance.randint(2, 4)
            return [self._strided(pair, shape) for pair in pairs]
        length = most if chance.random() < 0.4 else chance.randint(1, most)
        return [self._slice(pair, length) for pair in pairs]

    def _slice(self, pair: _Pair, length: int) -> _Pair:
        start = self._chance.randint(0, len(pair.array) - length)
        return pair.through(lambda whole: whole[start : start + length])

    def _strided(self, pair: _Pair, shape: tuple[int, int]) -> _Pair:
        """Part of a matrix: of its columns or every other one, perhaps reversed or transposed."""
        chance, is_turned = self._chance, self._chance.random() < 0.5
        rows, columns = shape[::-1] if is_turned else shape
        step, way, first = chance.choice((1, 2)), chance.choice((1, -1)), chance.randrange(2)
        width = (columns - 1) * step + 2
        part = self._slice(pair, rows * width).through(
            lambda flat: flat.reshape((rows, width))[::way, first::step][:, :columns]
        )
        return part.through(lambda matrix: matrix.T) if is_turned else part

    def _value(self, dtype: np.dtype[Any]) -> int:
        return self._chance.getrandbits(8 * dtype.itemsize)

    def _fill(self, stream: Stream) -> _Effect:
        ((tensor, array),) = self._parts(1)
        value = self._value(array.dtype)
        tensor.fill(value, stream=stream)
        return lambda: array.fill(value)

    def _copy(self, stream: Stream) -> _Effect:
        source, target = self._parts(2)
        target.tensor.copy_from(source.tensor, stream=stream)
        return lambda: np.copyto(target.array, source.array.copy())

    def _convert(self, stream: Stream) -> None:
        (source,), target = self._parts(1), self._chance.choice(self._pairs)
        if source.array.size <= target.array.size:
            shape, dtype = source.array.shape, target.array.dtype
            target = self._slice(target, source.array.size).through(lambda t: t.reshape(shape))
            target.tensor.copy_from(source.tensor.astype(dtype, stream=stream), stream=stream)
            target.array[...] = source.array.astype(dtype)

    def _add(self, stream: Stream) -> _Effect:
        a, b, out = self._parts(3, "u4")
        if any(np.may_share_memory(out.array, each.array) for each in (a, b)):
            return self._step(stream)  # its invocations would race with each other
        factor = self._value(out.array.dtype)
        arguments: Any = {"reads": [a.tensor, b.tensor], "writes": out.tensor, "scalars": [factor]}
        stream.launch(self._kernels["add"], out.array.size, **arguments)
        return lambda: kernels.add(a.array, b.array, out.array, factor)

    def _step(self, stream: Stream) -> _Effect:
        ((tensor, array),) = self._parts(1, "u4")
        increment = self._value(array.dtype)
        stream.launch(self._kernels["step"], array.size, writes=tensor, scalars=[increment])
        return lambda: kernels.step(array, increment)

    def _command(self, stream: Stream) -> None:
        self._chance.choice(self._commands)(stream)()

    def _write(self, stream: Stream) -> None:
        ((tensor, array),) = self._parts(1)
        values = np.arange(array.size, dtype=array.dtype) ^ self._value(array.dtype)
        array[...] = values.reshape(array.shape)
        if tensor.kind == "storage":
            tensor.copy_from(self._device.put(array, stream=stream), stream=stream)
        else:
            tensor.write(array, stream=stream)

    def _read(self, stream: Stream) -> None:
        self._check(self._parts(1)[0], stream)

    def _renew(self, stream: Stream) -> None:
        """Free a tensor, whose memory the next one may get. Now and then, drop a stream too."""
        index = self._chance.randrange(len(self._pairs))
        self._pairs[index].tensor.free()
        self._pairs[index] = self._new_pair(self._pairs[index].array.dtype, stream)
        if self._chance.random() < 0.2:
            self._streams[self._streams.index(stream)] = self._device.stream()

    def _capture(self, stream: Stream) -> None:
        with stream.capture() as capture:
            effects = [command(stream) for command in self._chance.choices(self._commands, k=5)]
        self._captures = [*self._captures[-1:], (capture, effects)]

    def _replay(self, stream: Stream) -> None:
        if self._captures:
            capture, effects = self._chance.choice(self._captures)
            capture.replay(stream)
            for effect in effects:
                effect()

    def _order(self, stream: Stream) -> None:
        if self._chance.random() < 0.5:
            stream.wait(self._chance.choice(self._streams).record())
        else:
            stream.barrier(self._parts(1)[0].tensor)

    def _call_back(self, stream: Stream) -> None:
        seconds = self._chance.random() / 500
        stream.callback(lambda: time.sleep(seconds))

    def _check(self, pair: _Pair, stream: Stream | None) -> None:
        tensor = pair.tensor
        if tensor.kind == "storage":
            tensor = self._device.put(tensor, stream=stream)
        wrong = np.flatnonzero(tensor.numpy(stream=stream) != pair.array)
        if wrong.size:
            raise AssertionError(
                f"{pair.tensor!r} differs from NumPy in {wrong.size} items, from {wrong[0]} on, "
                f"after {len(self._log)} steps that end with: {', '.join(self._log[-12:])}"
            )

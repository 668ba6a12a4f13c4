"""The ways to share a dict of arrays through a file in shared memory. Each is set up untimed."""

import contextlib
import mmap
import os
import pickle
import struct
from itertools import accumulate
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import tensordict
import torch

import hal

Arrays = dict[str, np.ndarray]


class Store:
    name: str

    def __init__(self, path: str, arrays: Arrays) -> None:
        self.path = path
        self.arrays = arrays

    def publish(self) -> None:
        raise NotImplementedError

    def attach(self) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def write(self, pieces: list[Any]) -> None:
        with open(self.path, "wb", buffering=0) as file:
            offset = 0
            for start in range(0, len(pieces), 1024):
                offset += os.pwritev(file.fileno(), pieces[start : start + 1024], offset)

    def map(self) -> mmap.mmap:
        with open(self.path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


class Plughal(Store):
    name = "plughal"

    def publish(self) -> None:
        hal.publish(self.path, self.arrays)

    def attach(self) -> Any:
        return hal.attach(self.path)

    def remove(self) -> None:
        hal.unlink(self.path, missing_ok=True)


class PlughalTorch(Plughal):
    name = "plughal, torch"

    def __init__(self, path: str, arrays: Arrays) -> None:
        super().__init__(path, _tensors(arrays))

    def attach(self) -> Any:
        return hal.attach(self.path, framework="torch")


class Floor(Store):
    """No metadata at all: the reader knows the layout."""

    name = "floor: bare pwrite and mmap"

    def __init__(self, path: str, arrays: Arrays) -> None:
        super().__init__(path, arrays)
        offsets = accumulate((array.nbytes for array in arrays.values()), initial=0)
        self.index = [(k, a.shape, a.dtype, at) for (k, a), at in zip(arrays.items(), offsets)]
        self.uniform = len({(array.shape, array.dtype) for array in arrays.values()}) == 1

    def publish(self) -> None:
        self.write(list(self.arrays.values()))

    def attach(self) -> Any:
        data = np.frombuffer(self.map(), np.uint8)
        if self.uniform:
            _, shape, dtype, _ = self.index[0]
            return dict(zip(self.arrays, data.view(dtype).reshape(-1, *shape)))
        return {key: np.ndarray(shape, dtype, data, at) for key, shape, dtype, at in self.index}


class Pickle(Store):
    name = "pickle 5"

    def publish(self) -> None:
        with open(self.path, "wb", buffering=1 << 20) as file:
            pickle.dump(self.arrays, file, protocol=5)

    def attach(self) -> Any:
        return pickle.loads(self.map())


class PickleOutOfBand(Store):
    name = "pickle 5, out of band"

    def publish(self) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(self.arrays, protocol=5, buffer_callback=buffers.append)
        raw = [buffer.raw() for buffer in buffers]
        head = pickle.dumps((body, list(accumulate(map(len, raw), initial=0))))
        head += bytes(-(8 + len(head)) % 64)
        self.write([struct.pack("Q", len(head)), head, *raw])

    def attach(self) -> Any:
        data = memoryview(self.map())
        start = 8 + struct.unpack_from("Q", data)[0]
        body, edges = pickle.loads(data[8:start])
        data = data[start:]
        return pickle.loads(body, buffers=[data[a:b] for a, b in zip(edges, edges[1:])])  # noqa: RUF007


class SafetensorsNumpy(Store):
    name = "safetensors, NumPy"

    def publish(self) -> None:
        safetensors.numpy.save_file(self.arrays, self.path)

    def attach(self) -> Any:
        return safetensors.numpy.load_file(self.path)


class SafetensorsTorch(Store):
    name = "safetensors, torch"

    def __init__(self, path: str, arrays: Arrays) -> None:
        super().__init__(path, _tensors(arrays))

    def publish(self) -> None:
        safetensors.torch.save_file(self.arrays, self.path)

    def attach(self) -> Any:
        return safetensors.torch.load_file(self.path)


class TensorDict(Store):
    name = "tensordict, consolidated"

    def __init__(self, path: str, arrays: Arrays) -> None:
        super().__init__(path, arrays)
        self.tree = tensordict.TensorDict(_tensors(arrays))

    def publish(self) -> None:
        self.tree.consolidate(self.path)

    def attach(self) -> Any:
        return tensordict.from_consolidated(self.path)


def _tensors(arrays: Arrays) -> dict[str, Any]:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


STORES = (
    Plughal,
    PlughalTorch,
    Floor,
    Pickle,
    PickleOutOfBand,
    SafetensorsNumpy,
    SafetensorsTorch,
    TensorDict,
)

"""The object that the suite's tensors are lent to, in a worker."""

import os
import signal
import time
from pathlib import Path
from typing import Any

from hal.device.selection import device_for
from hal.device.tensor import Tensor
from hal.shared.bundles import attach


class Borrower:
    def __init__(self) -> None:
        self._kept: Tensor | None = None

    def echo(self, tree: Any) -> Any:
        return tree

    def describe(self, tensor: Tensor) -> tuple[str, str, Any]:
        return (
            tensor.device.info.id,
            repr(tensor.spec),
            tensor.device.get(tensor.device.put(tensor)),
        )

    def swap(self, tensor: Tensor, value: int, gate: str | None = None) -> Any:
        """Once the file `gate` exists, return its values and fill it, on a stream of its own."""
        while gate and not Path(gate).exists():
            time.sleep(0.002)
        before = tensor.numpy()
        tensor.fill(value, stream=tensor.device.stream())
        return before

    def fill_then_read(self, written: Tensor, read: Tensor, value: int) -> Any:
        written.fill(value)
        return read.numpy()

    def doubled(self, tensor: Tensor) -> dict[str, Tensor]:
        result = tensor.device.put(tensor.numpy() * 2)
        return {"result": result, "tied": result, "row": result[0]}

    def keep(self, tensor: Tensor) -> None:
        self._kept = tensor

    def attach(self, name: str, device_id: str) -> Any:
        """Keep a bundle's tensors, and return their values."""
        self._attached = attach(name, device=(device := device_for(device_id)))
        return device.get(self._attached)

    def use_kept(self) -> Any:
        assert self._kept is not None
        return self._kept.numpy()

    def fail_late(self, tensor: Tensor) -> None:
        (stream := tensor.device.stream()).callback(lambda: 1 / 0)
        tensor.fill(1, stream=stream)

    def die(self, tensor: Tensor) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

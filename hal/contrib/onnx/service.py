"""A model as a named server offers it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from hal.contrib.onnx.model import OnnxModel


class OnnxService:
    """Only what many clients can share: not a model's steps, and not its `close`."""

    def __init__(self, path: str, isolated: bool = False, **options: Any) -> None:
        self._model = OnnxModel(path, isolated, **options)

    def input_names(self) -> list[str]:
        return self._model.input_names

    def output_names(self) -> list[str]:
        return self._model.output_names

    def providers(self) -> list[str]:
        return self._model.providers

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        return {name: _sendable(each) for name, each in self._model.run(feeds, outputs).items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._model.__exit__(*exception)


def _sendable(value: Any) -> Any:
    """Clients get strings as nested lists."""
    if isinstance(value, list):
        return list(map(_sendable, value))
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.hasobject else value

"""An ONNX Runtime session, as a worker serves it: its arguments and results are trees."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hal._checks import did_you_mean
from hal.errors import BackendUnavailableError, CorruptDataError

STRINGS = "tensor(string)"
_CPU = "CPUExecutionProvider"
_UNREADABLE = ("InvalidProtobuf", "InvalidGraph", "InvalidArgument", "NoModel", "Fail")


def pack_strings(value: Any) -> Any:
    """Turn an array of strings into a tree, which a call carries faster than it would a pickle.

    NumPy's own string types would lose trailing NULs, and pad all to the longest.
    """
    if isinstance(value, np.ndarray):
        return {"shape": value.shape, "items": value.ravel().tolist()}
    return None if value is None else list(map(pack_strings, value))  # an optional, or a sequence


def unpack_strings(packed: Any) -> Any:
    if isinstance(packed, dict):
        return np.array(packed["items"], object).reshape(packed["shape"])
    return None if packed is None else list(map(unpack_strings, packed))


def has_strings(type_name: str) -> bool:
    return STRINGS in type_name and "map(" not in type_name


def signature_of(description: Any) -> int:
    return zlib.crc32(repr(description).encode())


class Session:
    def __init__(
        self,
        source: str | bytes,
        label: str,
        providers: Sequence[Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise BackendUnavailableError(
                f"OnnxModel needs ONNX Runtime ({error}). In a clone of plughal, run "
                'pip install ".[onnx]".'
            ) from None
        known = onnxruntime.get_available_providers()
        asked = [each if isinstance(each, str) else each[0] for each in providers or [_CPU]]
        for name in asked:
            if name not in known:
                raise ValueError(f"ONNX Runtime has no provider {name!r}, only {', '.join(known)}.")
        settings = _settings(onnxruntime, options)
        try:
            self._session = session = onnxruntime.InferenceSession(
                source, settings, providers or [_CPU]
            )
        except Exception as error:
            if type(error).__name__ in _UNREADABLE:
                raise CorruptDataError(
                    f"{label} is not a model that can be loaded: {error}"
                ) from None
            raise RuntimeError(f"{label} could not be loaded: {error}") from None
        # When a provider fails, at loading or in a run, ONNX Runtime goes on with the CPU.
        if set(asked).isdisjoint(session.get_providers()):
            raise BackendUnavailableError(
                f"{label} would run on the CPU, since {' and '.join(asked)} failed to load. ONNX "
                "Runtime's log says why; often a library or a driver is missing. To accept the "
                f"CPU, add {_CPU!r} to providers."
            )
        if _CPU not in asked:
            session.disable_fallback()
        self._label = label
        self._inputs = [each.name for each in session.get_inputs()]
        self._outputs = [each.name for each in session.get_outputs()]
        arguments = (
            *session.get_inputs(),
            *session.get_overridable_initializers(),
            *session.get_outputs(),
        )
        self._strings = {each.name for each in arguments if has_strings(each.type)}
        for each in arguments:
            if re.search(r"bfloat16|float[48]|int[24]\)", each.type):
                raise TypeError(
                    f"{label} has {each.name!r} of the type {each.type}, which ONNX Runtime cannot "
                    "pass as a NumPy array. Add a Cast node to the model."
                )
        self._signature = signature_of(self.describe())

    def describe(self) -> list[list[tuple[str, str, list[Any]]]]:
        """The name, type and shape of each input, each that has a default, and each output."""
        session = self._session
        groups = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
        return [[(each.name, each.type, each.shape) for each in group] for group in groups]

    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    def run_all(self, signature: int, *values: Any) -> Any:
        """The usual case, in its cheapest form: each input, in order. A lone output comes bare."""
        results = self.run(signature, dict(zip(self._inputs, values)), self._outputs)
        return results[0] if len(results) == 1 else results

    def run(self, signature: int, feeds: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
        if signature != self._signature:
            raise RuntimeError(
                f"{self._label} was loaded again after a crash, and now has other inputs or "
                "outputs. Make a new OnnxModel."
            )
        if strings := self._strings:
            feeds = {n: unpack_strings(each) if n in strings else each for n, each in feeds.items()}
        try:
            results: list[Any] = self._session.run(outputs, feeds)
        except Exception as error:
            shapes = {name: getattr(each, "shape", None) for name, each in feeds.items()}
            kind = ValueError if type(error).__name__ == "InvalidArgument" else RuntimeError
            raise kind(f"{self._label} failed on inputs of the shapes {shapes}: {error}") from None
        if strings:
            return [
                pack_strings(each) if n in strings else each for n, each in zip(outputs, results)
            ]
        return results


def _settings(onnxruntime: Any, options: Mapping[str, Any]) -> Any:
    settings = onnxruntime.SessionOptions()
    names = [name for name, each in vars(type(settings)).items() if isinstance(each, property)]
    for name, value in options.items():
        if "." in name:
            settings.add_session_config_entry(
                name, str(int(value) if type(value) is bool else value)
            )
            continue
        if name not in names:
            hint = did_you_mean(name, names) or f"There are {', '.join(names)}."
            raise ValueError(f"ONNX Runtime has no session option {name!r}. {hint}")
        current = getattr(settings, name)
        members = getattr(type(current), "__members__", {})  # an enum's may be given by name
        try:
            setattr(settings, name, members.get(value, value) if isinstance(value, str) else value)
        except TypeError:
            wanted = " or ".join(members) or type(current).__name__
            raise TypeError(f"The session option {name} takes {wanted}, not {value!r}.") from None
    return settings

"""Annotations that are evaluated only when they are asked for, as from Python 3.14 on.

They may name what is imported only for a type checker, or has yet to be defined.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

#: For pickling. A reference would bring along all the globals of the module that it is in.
REDUCERS: dict[type, Callable[[Any], Any]] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format, ForwardRef, get_annotations

    REDUCERS[ForwardRef] = lambda reference: (
        functools.partial(ForwardRef, module=reference.__forward_module__),
        (reference.__forward_arg__,),
    )

_COPIED = [
    "__defaults__",
    "__dict__",
    "__doc__",
    "__kwdefaults__",
    "__module__",
    "__name__",
    "__qualname__",
]


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        options["annotation_format"] = Format.FORWARDREF
    return list(inspect.signature(function, **options).parameters.values())


def with_text_annotations(function: FunctionType) -> FunctionType:
    """Return a copy."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in _COPIED:
        setattr(copy, name, getattr(function, name))
    if sys.version_info >= (3, 14):
        copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy


def add_annotations(cls: type, attributes: dict[str, Any]) -> None:
    """To a class's attributes, from which cloudpickle leaves them out."""
    if sys.version_info >= (3, 14) and vars(cls).get("__annotate_func__"):
        attributes["__annotations__"] = get_annotations(cls, format=Format.FORWARDREF)

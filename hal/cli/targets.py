"""Making the object that `hal serve` is told to serve."""

import atexit
import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from hal._checks import did_you_mean
from hal.errors import HalError, NotFoundError

_MODEL_SUFFIXES = ".onnx", ".ort"


def is_target(text: str) -> bool:
    module, _, attributes = text.partition(":")
    is_named = all(part.isidentifier() for part in (*module.split("."), *attributes.split(".")))
    return is_named or text.lower().endswith(_MODEL_SUFFIXES)


def enter(target: str, keywords: dict[str, Any], stack: contextlib.ExitStack) -> object:
    served = _load(target, keywords)
    if isinstance(served, contextlib.AbstractContextManager):
        with _users_code(f"Entering {target}"):
            entered = stack.enter_context(served)
        return served if entered is None else entered
    return served


def enter_in_replica(target: str, keywords: dict[str, Any], keeps_stdout_clear: bool) -> object:
    if keeps_stdout_clear:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    atexit.register((stack := contextlib.ExitStack()).close)
    return enter(target, keywords, stack)


def _load(target: str, keywords: dict[str, Any]) -> object:
    if target.lower().endswith(_MODEL_SUFFIXES):
        from hal.contrib.onnx.service import OnnxService

        return OnnxService(target, **keywords)
    found = _find(target)
    # Not whatever is callable: so is many a model that is ready to be served.
    if isinstance(found, type | functools.partial) or inspect.isroutine(found):
        with _users_code(f"Calling {target}"):
            return found(**keywords)
    if keywords:
        raise ValueError(f"{target} is an object that has been made already, so it takes no --arg.")
    return found


def _find(target: str) -> Any:
    module, _, attributes = target.partition(":")
    sys.path.insert(0, os.getcwd())
    with _users_code(f"Importing {module}"):
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # it is there, and lacks something else
            found = None
    if found is None:
        hint = "Leave out the .py." if module.endswith(".py") else "Check its name, or install it."
        raise NotFoundError(f"There is no module {module!r}, here or installed. {hint}")
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            hint = did_you_mean(attribute, dir(found)) or "Name a class, a function or an object."
            raise NotFoundError(f"{target} does not exist: there is no {attribute!r}. {hint}")
        found = getattr(found, attribute)
    return found


@contextlib.contextmanager
def _users_code(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise HalError(
            f"{action} raised {type(error).__name__}: {str(error).rstrip('.')}. "
            "`hal --traceback serve ...` shows where."
        ) from error

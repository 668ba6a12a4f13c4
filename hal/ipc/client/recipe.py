"""How a worker is to make its object, pickled so that none of the caller's code runs again."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from hal._native import Packed
from hal.tree.messages import pack

#: cloudpickle's list of modules to pickle by value is global.
_lock = threading.Lock()


def write_recipe(
    factory: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Packed:
    remedy = "Open files, locks and the like in the constructor instead."
    data = dump((factory, args, dict(kwargs)), f"{factory!r} and its arguments", remedy)
    return pack(np.frombuffer(data, np.uint8), "recipe")


def dump(value: object, subject: str, remedy: str) -> bytes:
    with _lock:
        # `__main__` goes by value anyway. A module that spawns as it is imported must too, or the
        # worker would import it and spawn a worker in turn.
        modules = _not_yet_by_value(_modules_being_run())
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            data: bytes = cloudpickle.dumps(value)
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(f"{subject} cannot be sent to a worker: {error}. {remedy}") from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return data


def _not_yet_by_value(modules: Iterable[ModuleType]) -> set[ModuleType]:
    already = cloudpickle.list_registry_pickle_by_value()
    return {module for module in modules if module.__name__ not in already}


def _modules_being_run() -> Iterator[ModuleType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = frame.f_globals.get("__name__", "__main__")
        module = sys.modules.get(name)
        importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
        if module is not None and importing and name != "__main__":
            yield module
        frame = frame.f_back

"""How a worker is to make its object, pickled so that none of the caller's code runs again."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hal.ipc.references.leaves import is_reference
from hal.tree import pickling
from hal.tree.definitions import own_origin

#: A restart needs the arguments as they were, so only references are left out of the pickle.
_POLICY = pickling.Policy(takes_all=False, is_leaf=is_reference)


def write_recipe(
    factory: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    subject: str,
    remedy: str,
) -> tuple[Any, ...]:
    """Return the tree of a START message."""
    pickling.forget_definitions()
    data, arrays, _ = pickled(
        (factory, args, dict(kwargs), pickling.ALIASES), subject, remedy, _POLICY
    )
    return own_origin(), _log_levels(), np.frombuffer(data, np.uint8), arrays


def pickled(
    value: object, subject: str, remedy: str, policy: pickling.Policy | None = None
) -> pickling.Parts:
    try:
        return pickling.dump(value, policy)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"{subject} cannot be sent to a worker: {error}. {remedy}") from error


def _log_levels() -> dict[str, int]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        name: int(each.level)
        for name, each in loggers.items()
        if isinstance(each, logging.Logger) and (each.level or not name)
    }

"""The decorators of hooks."""

from collections.abc import Callable
from typing import Any, TypeVar

import pluggy

_Hook = TypeVar("_Hook", bound=Callable[..., Any])

hookimpl = pluggy.HookimplMarker("hal")
hookspec = pluggy.HookspecMarker("hal")(firstresult=True)


def concurrent(hook: _Hook) -> _Hook:
    """Let a slow hook run beside any other hook of its device, itself included.

    It has effect on `hal_alloc`, `hal_register` and `hal_kernel`, as long as each wrapper of that
    hook has the mark too. Other threads can then use the device meanwhile.
    """
    vars(hook)["is_concurrent"] = True
    return hook

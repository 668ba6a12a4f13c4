"""`hal.open`."""

from hal.config import backend_choice, isolation_choice
from hal.device.device import Device
from hal.device.selection import choose, open_chosen


def open(backend: str | None = None, *, isolated: bool | None = None) -> Device:
    """Open a device, such as "name" or "name:1".

    The argument wins, then `HAL_BACKEND`, then `backend` in the nearest `hal.toml` or
    `[tool.hal]`, then the best real device, and else the host. A backend that was named and cannot
    run raises BackendUnavailableError: there is no falling back.

    An `isolated` device runs in a process of its own, so a crash in its driver costs only the
    device. That too may be set by `HAL_ISOLATED`, or by `isolated` in those files.
    """
    choice = backend_choice(backend)
    if not isolation_choice(isolated):
        return open_chosen(*choose(choice))
    from hal.isolated.proxy import start

    return open_chosen(*start(choice))

"""How a server is noticed by processes that have other channels than it has.

Every process has the default host backend. So a server on other channels also holds a name there,
its *signpost*, to which nobody connects.
"""

import contextlib
from dataclasses import replace

from hal._pids import mention
from hal.errors import ConfigError, HalError
from hal.plugin import BundleInfo
from hal.plugin.discovery import default_host_hooks, host_hooks, host_in_use

#: It follows the server's name. No user's name has it, since it is not printable.
_MARK = "\t"


class Signpost:
    """Put it up once the server has its name, and take it down before the server gives that up."""

    def __init__(self, name: str) -> None:
        self._listeners: list[object] = []
        if _has_other_channels():
            # It only improves a client's error, so the server runs without it if need be.
            with contextlib.suppress(HalError, ValueError):
                self._listeners.append(default_host_hooks().hal_listen(name + _MARK)[0])

    def take_down(self) -> None:
        while self._listeners:
            default_host_hooks().hal_hang_up(self._listeners.pop())


def refuse_other_host(name: str) -> None:
    """Raise ConfigError if a server has this name on other channels than this process's."""
    if (found := _elsewhere(name)) is None:
        return
    # A server on our own channels has a signpost too, and may have started or stopped just now.
    if host_hooks().hal_locate(name) is None and _elsewhere(name) == found:
        host = host_in_use()
        ours = f"{host.name!r}, set by {host.origin}" if host.name else "the default"
        raise ConfigError(
            f"Server {name!r}{mention(listed_pid(name))} has another host backend than this "
            f"process, which has {ours}. Give both the same HAL_HOST_BACKEND, or `host_backend` in "
            "hal.toml."
        )


def list_names() -> list[BundleInfo]:
    """List the store's bundles, and the servers, whichever backend has their channels."""
    hooks, default = host_hooks(), default_host_hooks()
    infos = hooks.hal_list(None)
    if hooks is not default and "store" in hooks.roles:
        with contextlib.suppress(HalError):
            infos = [*infos, *(info for info in default.hal_list(None) if info.kind == "server")]
    listed = {(info.kind, info.name, info.pid): info for info in infos}
    for kind, name, pid in list(listed):
        if name.endswith(_MARK):  # which cannot tell whether its server has clients
            server = replace(listed.pop((kind, name, pid)), name=name[:-1], in_use=None)
            listed.setdefault((kind, server.name, pid), server)
    return list(listed.values())


def listed_pid(name: str) -> int | None:
    """Our id for a server's process. `hal_locate` gives the one that it has for itself."""
    with contextlib.suppress(HalError):
        for info in list_names():
            if (info.kind, info.name) == ("server", name):
                return info.pid
    return None


def _has_other_channels() -> bool:
    return host_hooks() is not default_host_hooks() and "channels" in host_hooks().roles


def _elsewhere(name: str) -> tuple[str, int] | None:
    locate = default_host_hooks().hal_locate
    with contextlib.suppress(HalError, ValueError):
        return locate(name + _MARK) or (locate(name) if _has_other_channels() else None)
    return None

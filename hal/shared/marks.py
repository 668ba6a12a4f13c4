"""Telling one version of a name from the next, on any store."""

from hal._waiting import poll
from hal.errors import ConfigError
from hal.plugin import Bytes, Mark
from hal.plugin.discovery import host_hooks


def wait_for_mark(name: str, seen: Mark | None, timeout: float) -> Mark | None:
    """As `hal_watch` does."""
    hooks = host_hooks()
    if "hal_watch" in hooks.present:
        return hooks.hal_watch(name, seen, timeout)
    found = poll(lambda: None if (mark := _listed_mark(name)) == seen else [mark], timeout)
    return seen if found is None else found[0]


def mark_of(data: Bytes, before: Mark) -> Mark:
    """Of a bundle that was attached after its name had the mark `before`."""
    hooks = host_hooks()
    return (hooks.hal_mark(data) if "hal_mark" in hooks.present else None) or before


def _listed_mark(name: str) -> Mark | None:
    for info in host_hooks().hal_list(None):
        if info.name == name and info.kind == "bundle":
            if not info.created:
                raise ConfigError(
                    f"The host backend cannot tell one version of bundle {name!r} from the next. "
                    "It needs hal_watch, or `created` in what hal_list returns."
                )
            return round(info.created * 1e9), info.nbytes
    return None

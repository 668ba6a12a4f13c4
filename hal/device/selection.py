"""Listing devices, and choosing one to open."""

import logging
import weakref
from collections.abc import Iterator
from typing import TypeGuard

from hal._facade import inner_of
from hal.config import Choice
from hal.device.device import Device
from hal.errors import BackendUnavailableError
from hal.plugin import Backend, DeviceInfo
from hal.plugin.discovery import find_backend, host_reference, installed, load_backend, new_hooks
from hal.plugin.dispatch import Hooks

_log = logging.getLogger("hal")
#: By id, the latest first.
_opened: dict[str, list[weakref.ref[Device]]] = {}
_kept_open: dict[str, Device] = {}


def devices() -> list[DeviceInfo]:
    """List the devices of every installed backend that can run here, best backend first."""
    return [info for _, infos in _usable_backends() for info in infos]


def survey() -> tuple[list[DeviceInfo], dict[str, str]]:
    """Return what `devices` does, and for each other backend why it cannot run, with the remedy."""
    failures: dict[str, str] = {}
    return [info for _, infos in _usable_backends(failures) for info in infos], failures


def choose(choice: Choice | None, *, quiet: bool = False) -> tuple[Hooks, DeviceInfo]:
    if choice is not None:
        return _choose_named(choice)
    for hooks, infos in _usable_backends({} if quiet else None):
        for info in infos:
            if not info.software:
                return hooks, info
            _log.info("Passing over %s, a software device, which must be named", info.id)
    hooks, infos = _probe(load_backend(host_reference()))  # raises the reason why it was left out
    return hooks, infos[0]


def open_chosen(hooks: Hooks, info: DeviceInfo) -> Device:
    device = Device(hooks, info)
    others = [each for each in _opened.get(info.id, ()) if _is_usable(each())]
    _opened[info.id] = [weakref.ref(device), *others]
    return device


def device_for(name: str) -> Device:
    """Where a tensor from another process goes: the last device of that id to be opened here.

    If there is none, one is opened, and stays open.
    """
    for reference in _opened.get(name, ()):
        if _is_usable(device := reference()):
            return device
    backend, _, index = name.rpartition(":")
    choice = Choice(backend, int(index), "a tensor from another process")
    device = _kept_open[name] = open_chosen(*choose(choice))
    return device


def _is_usable(device: Device | None) -> TypeGuard[Device]:
    return device is not None and inner_of(device).refusal is None


def _choose_named(choice: Choice) -> tuple[Hooks, DeviceInfo]:
    asked = f"Backend {choice.backend!r}, set by {choice.origin},"
    backend = find_backend(choice.backend, choice.origin)
    try:
        hooks, infos = _probe(backend)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"{asked} cannot run: {error}") from error
    for info in sorted(infos, key=lambda info: info.software):
        if choice.device_index in (None, info.index):
            return hooks, info
    if not infos:
        raise BackendUnavailableError(
            f"{asked} finds no device. Check its driver, or pick another."
        )
    raise BackendUnavailableError(
        f"{asked} has no device {choice.device_index}. "
        f"Pick one of {', '.join(info.id for info in infos)}."
    )


def _usable_backends(
    failures: dict[str, str] | None = None,
) -> Iterator[tuple[Hooks, list[DeviceInfo]]]:
    """Yield them best first, and start no driver until it is needed.

    The reason for leaving one out goes into `failures`, or else to the log.
    """

    def leave_out(name: str, reason: object, level: int) -> None:
        if failures is None:
            _log.log(level, "Leaving out backend %r: %s", name, reason)
        else:
            failures[name] = str(reason)

    backends = {}
    for name, reference in sorted(installed().items()):
        try:
            backends[name] = load_backend(reference)
        except BackendUnavailableError as error:
            leave_out(name, error, logging.WARNING)
    for name in sorted(backends, key=lambda n: (backends[n].is_host, -backends[n].priority)):
        try:
            hooks, infos = _probe(backends[name])
        except BackendUnavailableError as error:
            leave_out(name, error, logging.INFO)
            continue
        if infos:
            yield hooks, infos
        elif hooks.needs_device:
            leave_out(name, "it finds no device. Check its driver.", logging.INFO)


def _probe(backend: type[Backend]) -> tuple[Hooks, list[DeviceInfo]]:
    try:
        hooks = new_hooks(backend)
        return hooks, hooks.hal_devices()
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(
            f"it failed to list its devices: {type(error).__name__}: {error}. "
            "Check its driver, or report this to its authors."
        ) from error

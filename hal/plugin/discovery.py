"""Finding backends by entry point. Each is imported only when it is asked for."""

import functools
import importlib
import sys
from typing import TYPE_CHECKING, NamedTuple

from hal._checks import did_you_mean
from hal.config import host_choice
from hal.errors import BackendUnavailableError, ConfigError
from hal.plugin.dispatch import Hooks
from hal.plugin.handles import Backend
from hal.plugin.sandboxes import blocked_call
from hal.plugin.specs import API_VERSION

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUP = "plughal.backends"
_host_reference: str | None = None
_host: "Host | None" = None


class Host(NamedTuple):
    """The backend that was named to supply channels and the store. All is empty if none was."""

    name: str = ""
    #: Its "module:Class".
    reference: str = ""
    #: Where it was set, to follow the word "by" in a message.
    origin: str = ""


class UnknownBackendError(BackendUnavailableError, ConfigError):
    """Either a misspelt setting or a missing package: there is no telling which."""


def installed() -> dict[str, str]:
    """Map each installed backend's name to its "module:Class", importing none of them."""
    return {entry.name.lower(): entry.value for entry in _entry_points()}


def find_backend(name: str, origin: str) -> type[Backend]:
    return load_backend(_reference_of(name, f"Backend {name!r}, set by {origin},"))


def _reference_of(name: str, subject: str) -> str:
    references = installed()
    if name not in references:
        hint = did_you_mean(name, references) or "Install its package, or pick another."
        raise UnknownBackendError(
            f"{subject} is not installed "
            f"(installed: {', '.join(sorted(references)) or 'none'}). {hint}"
        )
    return references[name]


def load_backend(reference: str) -> type[Backend]:
    if sys.platform != "linux":
        raise BackendUnavailableError(
            f"plughal runs on Linux only, and this is {sys.platform}. "
            "Use a Linux container, a virtual machine or WSL 2."
        )
    module, _, attribute = reference.partition(":")
    try:
        found: object = importlib.import_module(module.strip())
        found = functools.reduce(getattr, attribute.strip().split("."), found)
    except BackendUnavailableError:
        raise
    except (Exception, SystemExit) as error:
        remedy = isinstance(error, OSError) and blocked_call(error)
        raise BackendUnavailableError(
            f"Backend {reference} failed to load: {type(error).__name__}: {error}."
            + (remedy or " Reinstall or remove its package.")
        ) from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise BackendUnavailableError(
            f"Backend {reference} is not a subclass of hal.plugin.Backend. "
            "Correct its package's entry point."
        )
    version = getattr(found, "api_version", None)
    if version != API_VERSION:
        raise BackendUnavailableError(
            f"Backend {reference} declares hook API version {version}, but this plughal has "
            f"version {API_VERSION}. Install matching releases of the two."
        )
    return found


def new_hooks(backend: type[Backend]) -> Hooks:
    """Make an instance of `backend`, with a plugin manager of its own."""
    return hooks_of(backend())


def hooks_of(backend: Backend) -> Hooks:
    return Hooks(backend, _new_default_host)


@functools.cache
def host_hooks() -> Hooks:
    """The hooks that serve this process's bundles and workers."""
    global _host
    host = configured_host() if _host is None else _host
    hooks = hooks_as_host(host)
    _host = host  # only now, so that a wrong setting can be corrected
    return hooks


def host_in_use() -> Host:
    """The choice that `host_hooks` follows, which is made once for each process."""
    host_hooks()
    assert _host is not None
    return _host


def configured_host() -> Host:
    """Read the settings as they are now."""
    if (choice := host_choice()) is None:
        return Host()
    name, origin = choice.backend, choice.origin
    return Host(name, _reference_of(name, f"Host backend {name!r}, set by {origin},"), origin)


def hooks_as_host(host: Host) -> Hooks:
    """Return a backend's channels and store, with the default host backend's hooks for the rest."""
    if host.reference in ("", host_reference()):
        return default_host_hooks()
    asked = f"Host backend {host.name!r}, set by {host.origin},"
    try:
        backend = load_backend(host.reference)
        hooks = Hooks(backend(), _new_default_host, only_roles=not backend.is_host)
    except Exception as error:
        raise BackendUnavailableError(f"{asked} cannot run: {error}") from error
    if not hooks.roles:
        raise ConfigError(
            f"{asked} has neither channels nor a store. Name a backend that has one of them. "
            "A device is chosen by HAL_BACKEND, or by `backend` in hal.toml."
        )
    return hooks


@functools.cache
def default_host_hooks() -> Hooks:
    return hooks_of(_new_default_host())


def _new_default_host() -> Backend:
    return load_backend(host_reference())()


def host_reference() -> str:
    """The "module:Class" of the default host backend, which has all that another leaves out."""
    global _host_reference
    if _host_reference is None:
        _host_reference = _find_host()
    return _host_reference


def describe_host() -> str:
    """What a worker gives to `adopt_host`."""
    return "\n".join([host_reference(), *host_in_use()])


def adopt_host(description: str) -> None:
    """Use the same host backend as the parent process, which also saves the search."""
    global _host_reference, _host
    _host_reference, *fields = description.split("\n", len(Host()))
    _host = Host(*fields)


def _find_host() -> str:
    # Try those that ship with the core first, so that no other backend is imported.
    entries = sorted(_entry_points(), key=lambda e: e.dist is None or e.dist.name != "plughal")
    failure = None
    for entry in entries:
        try:
            if load_backend(entry.value).is_host:
                return entry.value
        except BackendUnavailableError as error:
            failure = failure or error
    raise failure or BackendUnavailableError(
        "No host backend is installed. plughal finds backends by entry point, so install it "
        "with `pip install .` instead of putting its folder on the path."
    )


def _entry_points() -> "list[EntryPoint]":
    from importlib.metadata import entry_points  # slow to import, and workers do without it

    return list(entry_points(group=_GROUP))

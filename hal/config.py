"""Which backend the user asked for, and how: by argument, environment or config file."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from hal._checks import did_you_mean
from hal.errors import ConfigError

_KEYS = ("backend", "host_backend", "isolated")
SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_CHOICE = re.compile(r"([a-z0-9_.-]+)(?:\s*:\s*([0-9]{1,9}))?")


class Choice(NamedTuple):
    backend: str
    device_index: int | None
    #: Where it was set, to follow the word "by" in a message.
    origin: str


def backend_choice(argument: str | None) -> Choice | None:
    """Return the setting that wins, or None if the user has made none."""
    if argument is not None:
        if not isinstance(argument, str):
            raise TypeError(f"backend must be a name such as 'name' or 'name:0', not {argument!r}.")
        return _parse(argument, "the argument to hal.open()", ValueError)
    text, origin = _name_setting("backend", "HAL_BACKEND")
    return _parse(text, origin, ConfigError) if text.strip() else None


def host_choice() -> Choice | None:
    """Return the backend that is to supply channels and the store, or None for the default."""
    # A program that only spawns or publishes is not stopped by a mistake in the other settings.
    text, origin = _name_setting("host_backend", "HAL_HOST_BACKEND", only_about=rb"host[-_. ]?b")
    if not text.strip():
        return None
    match = _CHOICE.fullmatch(text.strip().lower())
    if match is None or match[2] is not None:
        raise ConfigError(
            f"{text!r}, set by {origin}, does not name a host backend. "
            "Write a backend's name alone, with no device index."
        )
    return Choice(match[1], None, origin)


def isolation_choice(argument: bool | None) -> bool:
    if argument is not None:
        if not isinstance(argument, bool):
            raise TypeError(f"isolated must be True, False or None, not {argument!r}.")
        return argument
    if (is_on := switch("HAL_ISOLATED")) is not None:
        return is_on
    settings, origin = _nearest_settings(only_about=b"isol")
    if not isinstance(value := settings.get("isolated", False), bool):
        raise ConfigError(
            f"isolated in {origin} must be true or false, with no quotes, not {value!r}."
        )
    return value


def switch(variable: str) -> bool | None:
    """Read an environment variable that turns something on or off. None if it is not set."""
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if text.lower() not in SWITCHES:
        raise ConfigError(f"{variable} must be 1 or 0, not {text!r}.")
    return SWITCHES[text.lower()]


def _name_setting(key: str, variable: str, only_about: bytes = b"") -> tuple[str, str]:
    """Return a setting's text, which is empty if it is not set, and where it was set."""
    if text := os.environ.get(variable, "").strip():
        return text, variable
    settings, origin = _nearest_settings(only_about)
    text = settings.get(key, "")
    if not isinstance(text, str):
        raise ConfigError(f"{key} in {origin} must be a name in quotes, not {text!r}.")
    return text, origin


def _parse(text: str, origin: str, error: type[Exception]) -> Choice:
    match = _CHOICE.fullmatch(text.strip().lower())
    if match is None:
        raise error(
            f"{text!r}, set by {origin}, does not name a backend. "
            "Write 'name' or 'name:index', as in the ids that hal.devices() lists."
        )
    return Choice(match[1], None if match[2] is None else int(match[2]), origin)


def _nearest_settings(only_about: bytes = b"") -> tuple[dict[str, Any], str]:
    """A broken file is passed over if the pattern `only_about` is nowhere in it."""
    try:
        start = Path.cwd()
    except FileNotFoundError:
        return {}, ""
    for folder in (start, *start.parents):
        try:
            path = folder / "hal.toml"
            if os.path.isfile(path):
                return _checked(_load(path), str(path))
            path = folder / "pyproject.toml"
            if os.path.isfile(path) and (table := _tool_table(path)) is not None:
                return _checked(table, f"[tool.hal] of {path}")
        except ConfigError:
            text = path.read_bytes() if os.access(path, os.R_OK) else b""
            if re.search(only_about, text.replace(b"\0", b"").lower()):
                raise
            break
    return {}, ""


def _tool_table(path: Path) -> Any:
    try:
        tools = _load(path).get("tool")
    except ConfigError:
        # A broken pyproject.toml that says nothing about us is not ours to complain of.
        if os.access(path, os.R_OK) and re.search(rb"tool\s*\.\s*hal\b", path.read_bytes()):
            raise
        return None
    return tools.get("hal") if isinstance(tools, dict) else None


def _load(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        data = path.read_bytes()
        # UTF-16 is what Windows PowerShell writes.
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(data.decode(encoding))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. A setting looks like this: backend = "name"'
        ) from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None


def _checked(settings: object, origin: str) -> tuple[dict[str, Any], str]:
    if not isinstance(settings, dict):
        raise ConfigError(f"{origin} must be a table of settings, not {settings!r}.")
    for key in settings:
        if key not in _KEYS:
            hint = did_you_mean(key.lower(), _KEYS) or f"Known keys: {', '.join(_KEYS)}."
            raise ConfigError(f"{origin} has the unknown key {key!r}. {hint}")
    return settings, origin

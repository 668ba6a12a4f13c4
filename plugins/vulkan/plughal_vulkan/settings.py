"""The backend's switches, which are environment variables."""

import os

from hal.errors import ConfigError


def is_on(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise ConfigError(f"{name} must be 1 or 0, not {os.environ[name]!r}.")

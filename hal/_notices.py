"""Lets a link pass a caller's trace notice up to `hal.tracing`, which it may not import."""

from collections.abc import Callable
from typing import Any

#: Each is given the channel, and the notice's key and descriptor.
listeners: list[Callable[[object, int, Any], None]] = []

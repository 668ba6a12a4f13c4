"""Where a link takes a caller's notice of a trace. `hal.tracing`, which lies above, answers."""

from collections.abc import Callable
from typing import Any

#: Each is given the channel, and the notice's key and descriptor.
listeners: list[Callable[[object, int, Any], None]] = []

"""The object in each of a named server's replicas."""

from collections.abc import Callable, Mapping
from typing import Any

from hal.ipc.server.door import Door
from hal.ipc.server.reception import Options, Reception


class Branch:
    def __init__(
        self,
        making: tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]],
        name: str,
        key: str,
        options: Options,
        index: int,
    ) -> None:
        factory, args, kwargs = making
        door = Door.of_replica(name, key)  # first, since the factory may change the environment
        self._reception = Reception(factory(*args, **kwargs), door, options, index)

    def run(self) -> None:
        self._reception.run()

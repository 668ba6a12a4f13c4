"""The future of a submitted run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hal._futures import Pending


class Run(Pending):
    """Follows the future of the session's call, and gives its outputs their names."""

    def __init__(self, call: Future[Any], name: Callable[[Any], dict[str, Any]]) -> None:
        Pending.__init__(self)
        self._call, self._name = call, name
        call.add_done_callback(self._settle)

    def cancel(self) -> bool:
        if self._call.cancel():
            self.mark_cancelled()
        return self.cancelled()

    def running(self) -> bool:
        return self._call.running()

    def _settle(self, call: Future[Any]) -> None:
        if call.cancelled():
            self.mark_cancelled()
            return
        try:
            self.set_result(self._name(call.result()))
        except Exception as error:
            self.set_exception(error)

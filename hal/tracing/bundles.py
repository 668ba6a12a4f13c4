"""The wrapper of the hooks behind bundles."""

from collections.abc import Sequence
from typing import Any

from hal.plugin import hookimpl
from hal.tracing.tracks import Around, Details, Lanes, Tracks, failure


class Bundles:
    def __init__(self, tracks: Tracks) -> None:
        self._tracks = tracks
        #: Each is known by its draft, once that is made.
        self._lanes = Lanes[list[object]](tracks, "publishing")

    @hookimpl(wrapper=True)
    def hal_create(self, name: str, nbytes: int) -> Around:
        made: list[object] = []
        self._lanes.begin(made, f"publish {name}", {})
        try:
            draft = yield from self._tracks.thread().around("reserve", {"bytes": nbytes})
        except BaseException as error:
            self._lanes.end(lambda each: each is made, failure(error))
            raise
        made.append(draft)
        return draft

    @hookimpl(wrapper=True)
    def hal_write(self, pieces: Sequence[Any]) -> Around:
        details = {"bytes": sum(piece.nbytes for piece in pieces)}
        return (yield from self._tracks.thread().around("write", details))

    @hookimpl(wrapper=True)
    def hal_commit(self, draft: object) -> Around:
        yield
        self._end(draft, {})

    @hookimpl(wrapper=True)
    def hal_release(self, draft: object) -> Around:
        self._end(draft, {"outcome": "discarded"})
        return (yield)

    @hookimpl(wrapper=True)
    def hal_attach(self, name: str) -> Around:
        return (yield from self._tracks.thread().attempt(name, f"attach {name}"))

    @hookimpl(wrapper=True)
    def hal_list(self) -> Around:
        self._tracks.thread().end_idle_wait()  # `attach` lists the bundles once it has given up
        return (yield)

    def _end(self, draft: object, details: Details) -> None:
        self._lanes.end(lambda made: bool(made) and made[0] is draft, details)

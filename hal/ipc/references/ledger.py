"""What one end of a link has shared with the other, and what it has yet to tell it.

A server keeps a client's memory open from call to call, until it is told to forget it. A client
keeps none of a server's, since a server speaks only when it is spoken to.
"""

import functools
import json
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from hal.errors import ClosedError, HalError
from hal.ipc.references.leaves import EXPORT, HANDLE, KEPT, Exported, References, Source
from hal.ipc.references.remote import Kept, Token
from hal.plugin import Descriptor, Export
from hal.tree.dtypes import encode_dtype

#: The kinds of news. FORGET and RELEASE say that some memory, or a handle, has gone. READ says only
#: that the last reply has been read.
FORGET, RELEASE, READ = range(3)
_MOST_DESCRIPTORS = 249
_CACHED_LEAVES = 32

_to_json = json.JSONEncoder(separators=(",", ":"), default=encode_dtype).encode


class Parcel(NamedTuple):
    """What a message carries besides its tree."""

    text: bytes
    descriptors: list[Descriptor]
    #: What to note once it has been sent.
    news_count: int
    shared: dict[int, Source]
    references: References | None
    leaves: tuple[Any, ...]


class Ledger:
    """One thread may encode and note, while another acknowledges."""

    def __init__(self, objects: dict[int, object] | None) -> None:
        #: The objects that a server keeps for this client. None on a client's side.
        self._objects = objects
        #: The sources that the peer has open, each with its hold and the reference that watches it.
        self.known: dict[int, tuple[object, object]] = {}
        #: For the next message: (what, its number, a hold). Finalizers add to it.
        self.news: deque[tuple[int, int, object]] = deque()
        self.on_news: Callable[[], None] = lambda: None
        #: What must be kept until the peer has read the message of that sequence number.
        self.leaving: deque[tuple[int, object]] = deque()
        #: The device of each id that a tensor was last lent from.
        self.devices = weakref.WeakValueDictionary[str, Any]()

    def tell(self, what: int, number: int = 0, hold: object = None) -> None:
        self.news.append((what, number, hold))
        self.on_news()

    def release(self, token: int) -> None:
        self.tell(RELEASE, token)

    def forget(self, number: int, _: object = None) -> None:
        if (entry := self.known.pop(number, None)) is not None:
            self.tell(FORGET, number, entry[0])

    def forget_all(self) -> None:
        for number in list(self.known):
            self.forget(number)

    def encode(self, references: References | None) -> Parcel:
        news = tuple([item[:2] for item in self.news.copy()]) if self.news else ()
        descriptors: list[Descriptor] = []
        shared: dict[int, Source] = {}
        leaves: tuple[Any, ...] = ()
        new: list[tuple[Any, ...]] = []
        events: tuple[Any, ...] = ()
        if references is not None:
            for number, source in references.sources.items():
                if number not in self.known:
                    new.append((number, source.kind, *_carry(_export_of(source), descriptors)))
                    shared[number] = source
            leaves = tuple(references.leaves)
            for index, item in references.objects.items():
                leaves += (self._describe(index, item, descriptors),)
            events = tuple(references.events)
        document = news, tuple(new), leaves, events
        is_usual = not (news or new or events) and len(leaves) <= _CACHED_LEAVES
        text = _cached_text(document) if is_usual else _text(document)
        return Parcel(text, descriptors, len(news), shared, references, leaves)

    def note_unsent(self, parcel: Parcel) -> None:
        for what, _, *details in parcel.leaves:
            if what == KEPT and self._objects is not None:
                self._objects.pop(details[0], None)

    def note_sent(self, parcel: Parcel, sequence: int) -> None:
        for _ in range(parcel.news_count):
            if (hold := self.news.popleft()[2]) is not None:
                self.leaving.append((sequence, hold))
        if (references := parcel.references) is None:
            return
        if self._objects is not None:
            if references.devices:
                self.leaving.append((sequence, references))
            return
        for number, source in parcel.shared.items():
            watch = weakref.ref(source.life, functools.partial(self.forget, number))
            self.known[number] = source.hold, watch
        for device in references.devices:
            if self.devices.get(name := device.info.id) is not device:
                self.devices[name] = device

    def acknowledge(self, seen: int) -> None:
        while self.leaving and self.leaving[0][0] <= seen:
            if isinstance(hold := self.leaving.popleft()[1], References):
                hold.take_back(is_returned=True)

    def holds_device_memory(self) -> bool:
        holds = [entry[0] for entry in list(self.known.values())]
        return bool(self.leaving) or any(holds) or any(item[2] for item in self.news.copy())

    def close(self) -> None:
        self.on_news = lambda: None
        self.known.clear()
        self.news.clear()
        self.leaving.clear()

    def _describe(
        self, index: int, item: Kept | Token | Exported, descriptors: list[Descriptor]
    ) -> tuple[Any, ...]:
        if isinstance(item, Exported):
            return EXPORT, index, *_carry(item.export, descriptors)
        if isinstance(item, Token):
            if item.ledger is not self:
                raise ClosedError(
                    "A RemoteObject in this call came from another client, from another replica "
                    "than the rest, from before a fork, or from a process that has since been "
                    "restarted. Ask this one for a new handle."
                )
            return HANDLE, index, item.value
        if self._objects is None:
            raise TypeError("hal.remote() is for a method's result, and cannot be an argument.")
        self._objects[token := int.from_bytes(os.urandom(8))] = item.value
        return KEPT, index, token, type(item.value).__qualname__


def _export_of(source: Source) -> Export:
    export: Export | None = source.export or source.life.export()
    if export is None:
        raise HalError("A bundle in this call has lost its name since it was sent. Call again.")
    return export


def _carry(export: Export, descriptors: list[Descriptor]) -> tuple[str, int]:
    """Return its token, and its descriptor's place or -1."""
    if export.descriptor is None:
        return export.token.hex(), -1
    if len(descriptors) == _MOST_DESCRIPTORS:
        raise ValueError("The call brings too many new allocations at once. Split it in two.")
    descriptors.append(export.descriptor)
    return export.token.hex(), len(descriptors) - 1


def _text(document: tuple[Any, ...]) -> bytes:
    return _to_json(document).encode("ascii")


_cached_text = functools.lru_cache(maxsize=256)(_text)

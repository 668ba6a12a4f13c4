"""Public objects are thin. Each stands for one object of a lower layer, which does the work."""

import operator
from typing import TYPE_CHECKING, Generic, TypeVar

_Inner = TypeVar("_Inner")


class Facade(Generic[_Inner]):
    __slots__ = ("_inner",)

    _inner: _Inner


if TYPE_CHECKING:

    def inner_of(facade: Facade[_Inner]) -> _Inner:
        """The one way in, so that what is behind a public object never becomes part of its API."""

else:
    inner_of = operator.attrgetter("_inner")

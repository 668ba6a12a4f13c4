"""What the compiled core and its plain twins agree on: a tree's nodes, its limits, and refusals.

A *node* is a tree's structure without its leaves. It is ARRAY, VALUE, or a container: (kind, keys,
children). `kind` is one of the four names below, or the class of a namedtuple, a dataclass or a
`StandIn`, whose fields are then the `keys`. `children` is a tuple of nodes or, if all are leaves,
those joined into one string. Nodes are hashable, and equal when their structures are.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from hal._facade import Facade

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Node: TypeAlias = str | tuple[Any, Any, Any]
#: Makes a namedtuple or a dataclass from its children.
Maker: TypeAlias = Callable[[list[Any]], Any]

ARRAY = "a"
VALUE = "v"
#: An array leaf that was a torch tensor. In a node it is an ARRAY.
TORCH = "t"
DICT = "dict"
ORDERED_DICT = "ordered"
LIST = "list"
TUPLE = "tuple"

KEY_TYPES = frozenset((str, int))
#: Subclasses, such as enums, are not among them: they would arrive as something else.
PLAIN_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes))

MAX_DEPTH = 100
#: Leaves and containers, but for the root. One that appears twice counts twice.
MAX_ITEMS = 1 << 22
#: Of a packed tree's keys and structure, and again of its leaves that are not arrays.
MAX_METADATA_BYTES = 1 << 30
MAX_DIMENSIONS = 64
#: Each packed array starts on a multiple of this.
ALIGNMENT = 64
#: What comes before the packed tree in a slot. The ticket takes 32 bytes, and the notes 16.
ENVELOPE_BYTES = 64
#: In a message, `bytes` of this size lie among the arrays, so that each side copies them once.
BLOB_BYTES = 1 << 10
#: In a message, an array of this size may be lent to its receiver in place.
LEASE_BYTES = 128 << 10

TOO_DEEP = f"nests more than {MAX_DEPTH} deep, or contains itself."
TOO_MANY = (
    f"takes the tree past its limit of {MAX_ITEMS:,} leaves and containers. "
    "Put long lists in arrays."
)
KEYS, VALUES = "The keys, dtypes and shapes", "The leaves that are not arrays"
RESIZED = (
    "An array changed its size while it was being sent. Leave it alone until the call is made."
)


class Leaf(Protocol):
    """What a tree needs of a leaf whose values are not on the host."""

    def place(self) -> Hashable:
        """Equal for two that are the same view of the same memory."""

    def is_plain(self) -> bool:
        """Has it a fixed shape, and C order?"""

    def is_readable(self) -> bool: ...

    def check_host_access(self, verb: str, subject: str) -> None: ...


_Leaf = TypeVar("_Leaf", bound=Leaf)


class DeviceArray(Facade[_Leaf]):
    """The base of `hal.Tensor` and `hal.TensorSpec`, which is how a tree holds a `Leaf`."""

    __slots__ = ()

    def __init__(self, leaf: _Leaf) -> None:
        self._inner = leaf


class RefusedError(Exception):
    """Gathers the path to a bad leaf as it rises, so that good trees pay nothing for paths."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path = ""

    def for_user(self, label: str) -> Exception:
        if self.reason not in (TOO_DEEP, TOO_MANY):
            return TypeError(f"{label}{self.path} {self.reason}")
        path = self.path if len(self.path) <= 40 else f"{self.path[:40]}..."
        return ValueError(f"{label}{path} {self.reason}")


class MalformedError(ValueError):
    """Bytes from outside are not what a writer of ours would have written."""


class Describer(Protocol):
    """Writes the parts of a message that only Python can."""

    def dtype(self, dtype: np.dtype[Any], flat: Any) -> bytes:
        """The walk is for naming a leaf whose dtype is refused."""

    def scalar(self, value: np.generic) -> bytes: ...

    def record(self, cls: type) -> bytes: ...


class Interpreter(Protocol):
    """Reads what a `Describer` wrote. It is given bytes from outside, and checks them."""

    def dtype(self, text: bytes) -> np.dtype[Any]: ...

    def scalar(self, payload: bytes) -> Any: ...

    def record(self, text: bytes, keys: tuple[str | int, ...]) -> Maker: ...

    def torch(self, array: Any) -> Any: ...


def check_metadata(subject: str, nbytes: int) -> None:
    if nbytes > MAX_METADATA_BYTES:
        raise ValueError(
            f"{subject} take over {MAX_METADATA_BYTES:,} bytes, the limit for a tree's metadata. "
            "Put large data in arrays, as np.frombuffer does."
        )


def step(kind: Any, keys: Any, index: int) -> str:
    """How a user would reach a container's child: `[0]`, `['key']` or `.field`."""
    if isinstance(kind, type):
        return f".{keys[index]}"
    return f"[{index if keys is None else keys[index]!r}]"


def plain_key(key: Any) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    raise RefusedError(f"has the key {key!r}, a {type(key).__name__}. Keys must be str or int.")


def untie(
    leaves: Sequence[Any], place: Callable[[Any], Hashable]
) -> tuple[list[Any], tuple[int, ...] | None]:
    """Return the first leaf at each place, and each leaf's index among those if any is tied."""
    seen: dict[Hashable, int] = {}
    distinct: list[Any] = []
    ties = []
    for leaf in leaves:
        index = seen.setdefault(place(leaf), len(seen))
        if index == len(distinct):
            distinct.append(leaf)
        ties.append(index)
    return distinct, tuple(ties) if len(distinct) < len(leaves) else None

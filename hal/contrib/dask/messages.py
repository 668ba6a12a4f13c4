"""What a Dask cluster's client, scheduler and workers tell each other, in forms msgpack carries."""

from typing import NamedTuple, TypeAlias

from hal import errors

#: A bundle goes in pieces of this size, so that none holds up an event loop.
CHUNK_BYTES = 4 << 20
#: An error's class, by name, and its message. Dask would log a raised one as a fault of its own.
Failure: TypeAlias = tuple[str, str]


class Listing(NamedTuple):
    """A bundle that every host is to have."""

    name: str
    #: Tells it from the others that have had the name.
    token: str
    nbytes: int
    replace: bool
    #: The scheduler's id, which it fills in.
    cluster: str = ""


def failure_of(error: Exception) -> Failure:
    return type(error).__name__, str(error)


def raise_failure(failure: Failure | None) -> None:
    if failure is not None:
        kind, message = failure
        raise {**vars(errors), "ValueError": ValueError}.get(kind, errors.HalError)(message)

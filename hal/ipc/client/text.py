"""The two ends of a call that are text: its method's name, and the exception in its reply."""

import functools

from hal._checks import check_public
from hal.errors import CorruptDataError
from hal.ipc.wire.exceptions import rebuild_exception
from hal.ipc.wire.link import Received
from hal.ipc.wire.signals import ERROR, FAILED, MAX_NAME_BYTES
from hal.tree.packed import MALFORMED


@functools.lru_cache(maxsize=1024)
def encode_name(method: str) -> bytes:
    check_public(method)
    name = method.encode()
    if len(name) > MAX_NAME_BYTES:
        raise ValueError(f"A method's name may take {MAX_NAME_BYTES} bytes, not {len(name)}.")
    return name


def failure_of(reply: Received, allow_pickle: bool) -> Exception:
    if reply.kind == FAILED:
        error: Exception = reply.tree
        return error
    try:
        if reply.kind == ERROR:
            return rebuild_exception(reply.tree, allow_pickle)
    except MALFORMED:
        pass
    return CorruptDataError("A reply is neither a result nor the report of an exception.")

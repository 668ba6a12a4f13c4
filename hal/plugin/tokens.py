"""Tokens for other processes. A driver trusts a handle, so a damaged one must not reach it."""

import struct
import zlib
from typing import Any

from hal.errors import CorruptDataError


class TokenFormat:
    """The fields of a backend's tokens, as a `struct` format. A checksum is added to them."""

    def __init__(self, backend: str, fields: str) -> None:
        self._backend, self._fields = backend, struct.Struct(fields)

    def pack(self, *fields: Any) -> bytes:
        return _checked(self._fields.pack(*fields))

    def unpack(self, token: bytes) -> tuple[Any, ...]:
        """Raises CorruptDataError unless `pack` made it."""
        data = token[: self._fields.size]
        if len(data) < self._fields.size or token != _checked(data):
            raise CorruptDataError(
                f"The token that arrived is damaged, or is not the {self._backend} backend's."
            )
        return self._fields.unpack(data)


def _checked(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")

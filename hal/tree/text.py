"""The compact JSON in which descriptions are written."""

import json
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode


def to_json(document: Any) -> bytes:
    return _encode(document).encode("ascii")


def from_json(data: bytes) -> Any:
    return _decode(data.decode("ascii"))

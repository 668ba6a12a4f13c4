"""The compact JSON in which descriptions are written."""

import json
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decoder: Any = json.JSONDecoder()


def to_json(document: Any) -> bytes:
    return _encode(document).encode("ascii")


def from_json(data: bytes) -> Any:
    text = data.decode("ascii")
    try:  # the scanner alone takes half the time for a short text, but allows no space around it
        document, end = _decoder.scan_once(text, 0)
        if end == len(text):
            return document
    except StopIteration:
        pass
    return _decoder.decode(text)

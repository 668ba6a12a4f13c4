"""Bundles that are written from docs/formats.md alone."""

import json
import struct
import zlib


def forge(outline, layout, arrays=b"", values=b""):
    """Its checksum is right, whatever it says."""
    texts = [x if type(x) is bytes else json.dumps(x).encode() for x in (outline, layout)]
    sections = [arrays, *texts, values]
    sizes = struct.pack("<4Q16x", *map(len, sections))
    checksum = zlib.crc32(sizes + b"".join(sections[1:]))
    return b"\x89plughal" + struct.pack("<II", 1, checksum) + sizes + b"".join(sections)


def store(folder, data):
    """Leave it as the persistent bundle "stored"."""
    folder.mkdir(0o700, exist_ok=True)
    path = folder / "stored.bundle"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    path.chmod(0o1600)
    return path

"""Keeping what compilers make on disk, for the core and for backends."""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from hal.plugin.programs import Source

_log = logging.getLogger("hal.kernels")
_DIGEST_BYTES = 32
_MOST_BYTES = 512 << 20
_KEY = re.compile("[0-9a-f]{64}")
#: A comment, or else a literal that may seem to hold one.
_COMMENT = re.compile(rb"""//[^\n]* | /\*.*?\*/ | " (?:\\.|[^"\n])* " | ' \\?. '""", re.X | re.S)
#: An included file, a module that Slang imports, or else one that is named in some other way.
_MENTION = re.compile(
    rb"""(?: \#\s*include (?:_next)? | __has_include(?=\s*\() | import | __include ) \b
    (?: [\s(]* ["<]([^">\n]+)[">] | \s+ ([\w.]+) \s* ; )?""",
    re.X,
)
_DEFINITION = re.compile(rb"\#\s*define\s+(\w+)")


class KernelCache:
    """A cache on disk for one compiler's output. Any process may use it at any time.

    Its files are in `folder` if that is given, and otherwise in plughal's cache, under `name`.
    """

    def __init__(self, name: str, folder: str | None = None) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache"
        root = os.environ.get("HAL_CACHE_DIR", "").strip() or os.path.join(home, "plughal")
        self._folder = Path(os.path.expanduser(folder or os.path.join(root, name)))

    @staticmethod
    def identity_of(path: str) -> object:
        """Return a value for a cache key that changes when the file at `path` is replaced."""
        status = os.stat(path)
        return os.path.realpath(path), status.st_size, status.st_mtime_ns

    def get(self, key: object, make: Callable[[], bytes], source: Source | None = None) -> bytes:
        """Return the bytes cached under the `repr` of `key`, or else call `make` and cache those.

        With `source`, the key also covers that source and every file that it may include.
        """
        included = _included(source)
        if included is not None and (found := self.recall((key, source, included))) is not None:
            return found
        made = make()
        if included is not None and included == _included(source):  # or one was edited meanwhile
            self.keep((key, source, included), made)
        return made

    def recall(self, key: object) -> bytes | None:
        # A driver may crash on a damaged image, so each file starts with its content's hash.
        with contextlib.suppress(OSError):
            stored = (path := self._path(key)).read_bytes()
            if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                with contextlib.suppress(OSError):
                    path.touch()
                return content
        return None

    def keep(self, key: object, content: bytes) -> None:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                draft = Path(scratch, "draft")
                draft.write_bytes(hashlib.sha256(content).digest() + content)
                draft.replace(self._path(key))
            self._trim()
        except OSError as error:
            _log.info("Not caching a kernel: %s. Set HAL_CACHE_DIR to another folder.", error)

    def _path(self, key: object) -> Path:
        return self._folder / hashlib.sha256(ascii(key).encode()).hexdigest()

    def _trim(self) -> None:
        """Remove what was used longest ago, beyond the limit."""
        with contextlib.suppress(FileNotFoundError):  # another process is doing the same
            kept = [(p.stat(), p) for p in self._folder.iterdir() if _KEY.fullmatch(p.name)]
            total = 0
            for status, path in sorted(kept, key=lambda pair: -pair[0].st_mtime):
                total += status.st_size
                if total > _MOST_BYTES:
                    path.unlink()


def is_mentioned(name: str, source: Source) -> bool:
    """False if the word is nowhere in the source, its macros or what it includes."""
    if (files := files_of(source)) is None:
        return True
    texts = [source.text.encode(), *(text.encode() for _, text in source.macros), *files.values()]
    return any(re.search(rb"\b%b\b" % name.encode(), text) for text in texts)


def files_of(source: Source) -> dict[str, bytes] | None:
    """Each file that it may include, under any macros, or None if only a compiler can tell."""
    found: dict[str, bytes] = {}
    pending = [(source.text.encode(errors="replace"), source.include)]
    macros = {name.encode() for name, _ in source.macros}
    modules: set[bytes] = set()
    while pending:
        text, folders = pending.pop()
        text = _without_comments(text)
        macros.update(_DEFINITION.findall(text))
        for mention in _MENTION.finditer(text):
            if mention.lastindex is None:
                return None
            modules.update((mention[2] or b"").split(b"."))
            for path in _candidates(mention, folders):
                if (real := os.path.realpath(path)) not in found and os.path.isfile(real):
                    with contextlib.suppress(OSError):  # which the compiler reports
                        found[real] = Path(real).read_bytes()
                        # Some compilers look beside each file on the way to this one.
                        beside = os.path.dirname(path), *folders
                        pending.append((found[real], tuple(dict.fromkeys(beside))))
    return None if modules & macros else found


def _without_comments(text: bytes) -> bytes:
    """With continued lines joined, as a preprocessor has it."""
    joined = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
    return _COMMENT.sub(lambda each: b" " if each[0].startswith(b"/") else each[0], joined)


def _candidates(mention: re.Match[bytes], folders: tuple[str, ...]) -> Iterator[str]:
    name = os.fsdecode(mention[1] or mention[2].replace(b".", b"/")).replace("\\", "/")
    stems = dict.fromkeys((name, name.replace("_", "-")))
    for folder in folders or ("",) * os.path.isabs(name):
        for stem in stems:
            for suffix in ("", ".slang", ".slang-module"):
                if "\0" not in stem:
                    yield os.path.join(folder, stem + suffix)


def _included(source: Source | None) -> list[tuple[str, bytes]] | None:
    if (files := {} if source is None else files_of(source)) is None:
        return None
    return [(path, hashlib.sha256(content).digest()) for path, content in files.items()]

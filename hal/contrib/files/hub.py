"""Fetching a model's weights from Hugging Face, into that library's own cache."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from hal._checks import did_you_mean
from hal._importing import import_late
from hal.contrib.files import gguf, shards
from hal.contrib.files.choosing import choose
from hal.contrib.files.stored import library
from hal.errors import HalError, NotFoundError

SCHEME = "hf://"
_ERRORS = "huggingface_hub.errors"
_ADDRESS = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<path>.*))?",
    re.ASCII,
)


class Address(NamedTuple):
    repository: str
    revision: str | None
    #: A file or a folder in it, or "".
    path: str

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.repository}{revision}/{self.path}".rstrip("/")


def parse(text: str) -> Address | None:
    if (match := _ADDRESS.fullmatch(text.removeprefix(SCHEME))) is None:
        return None
    revision = match["revision"] and unquote(match["revision"])
    return Address(match["repository"], revision, (match["path"] or "").strip("/"))


def fetch(address: Address) -> Path:
    """Download one model's files, and no others. Return the one that leads to the rest."""
    fact = f"There is no file {address}, so it is taken for a repository on Hugging Face"
    client = library("huggingface_hub", "hub", fact)

    def download(name: str, revision: str | None) -> Path:
        with _explained(address):
            return Path(client.hf_hub_download(address.repository, name, revision=revision))

    with _explained(address):
        names = _list(client, address)
    first = download(name := _pick(names, address), address.revision)
    # The cache names a snapshot for its commit. The branch may move on meanwhile.
    commit = first.parents[name.count("/")].name
    is_index = name.lower().endswith(".json")
    for part in shards.names_in(first) if is_index else gguf.parts_of(first.name):
        if part != first.name:
            download(posixpath.join(posixpath.dirname(name), part), commit)
    return first


def _list(client: Any, address: Address) -> list[str]:
    """The repository's files or, if the hub cannot be reached, those that are in the cache."""
    (repository, revision, _), errors = address, import_late(_ERRORS)
    try:
        return list(client.list_repo_files(repository, revision=revision))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as error:  # which kind depends on the HTTP library of its version
        try:
            options: dict[str, Any] = {
                "revision": revision,
                "local_files_only": True,
                "allow_patterns": [],
            }
            folder = Path(client.snapshot_download(repository, **options))
        except OSError:
            raise error from None
        if names := [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]:
            return names
        raise


def _pick(names: list[str], address: Address) -> str:
    if address.path in names:
        return address.path
    folder = address.path and f"{address.path}/"
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    if folder and not inside:
        hint = did_you_mean(address.path, names) or "Leave that out to get its model."
        raise NotFoundError(f"The repository {address.repository} has no {address.path!r}. {hint}")
    return folder + choose([name for name in inside if "/" not in name], str(address))


@contextmanager
def _explained(address: Address) -> Iterator[None]:
    errors = import_late(_ERRORS)
    repository, login = address.repository, "log in with `hf auth login`"
    try:
        yield
    except errors.GatedRepoError as error:
        raise HalError(
            f"The repository {repository} is gated. Accept its terms, and {login}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise NotFoundError(
            f"The repository {repository} has no revision {address.revision!r}. Name one of its "
            "branches, tags or commits."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise NotFoundError(
            f"There is no file {address}, and Hugging Face shows no repository {repository}. "
            f"Check the name, or for a private one {login}."
        ) from error
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise NotFoundError(
            f"There is no file {address}, and it could not be fetched from Hugging Face "
            f"({reason}). Check the name and the network, or download it and name the file."
        ) from error

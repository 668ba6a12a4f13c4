"""What `torch.save` writes. It is a pickle, so only torch's loader of weights ever reads it."""

import pickle
import re
import warnings
import zipfile
from typing import IO, Any

from hal.contrib.files.stored import Contents, library, path_of, size_of, truncated
from hal.errors import CorruptDataError

#: The format before torch 1.6 begins with a pickle of this number.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
#: Before it, a crafted file could run code in spite of `weights_only`.
_OLDEST_TORCH = "2.6"
_SAVE_AGAIN = "If you trust it, load it in a program, and save only its state_dict."


def is_legacy(start: bytes) -> bool:
    return start.startswith(pickle.PROTO) and _LEGACY_MAGIC in start


def is_checkpoint(archive: zipfile.ZipFile) -> bool:
    return any(name.endswith("/data.pkl") for name in archive.namelist())


def read(file: IO[bytes], archive: zipfile.ZipFile | None, subject: str) -> Contents:
    """The tensors lie in a mapping of the file. In the legacy format, they are in memory."""
    fact, members = f"{subject} is a PyTorch checkpoint", archive.infolist() if archive else []
    if any(member.filename.partition("/")[2] == "constants.pkl" for member in members):
        raise ValueError(f"{subject} is a TorchScript program, which is never run. {_SAVE_AGAIN}")
    torch = library("torch", "torch", fact)
    if torch.__version__ < _OLDEST_TORCH:  # which torch compares as versions
        raise ImportError(
            f"{fact}, which torch {torch.__version__} cannot load safely. Upgrade to "
            f"{_OLDEST_TORCH} or later."
        )
    # torch would take the mapped bytes of an archive that was compressed later for its values.
    can_map = {member.compress_type for member in members} == {zipfile.ZIP_STORED}
    try:
        with warnings.catch_warnings(action="ignore"):  # of old storages and other protocols
            source = path_of(file) if archive else file
            tree = torch.load(source, map_location="cpu", weights_only=True, mmap=can_map)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if not archive and file.tell() >= size_of(file):
            raise truncated(subject, "it ends in the middle of a PyTorch checkpoint") from None
        raise _explained(error, fact) from None
    return Contents(tree, {})


def is_setting(item: Any) -> bool:
    """Is it a dtype or a device, whose name says all that it does?"""
    return type(item).__module__ == "torch" and type(item).__name__ in ("device", "dtype")


def _explained(error: Exception, fact: str) -> Exception:
    """torch's own message advises turning the protection off, in several paragraphs."""
    text = str(error)
    if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", text)):
        return ValueError(
            f"{fact} that holds more than weights: its pickle refers to {name[1]}, and loading "
            f"that could run any code. {_SAVE_AGAIN}"
        )
    reason = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return CorruptDataError(
        f"{fact} that is truncated or damaged, or whose pickle is not one that torch loads as "
        f"weights ({reason.rstrip('.') or type(error).__name__}). Download it again, or save it "
        "with torch.save's defaults."
    )

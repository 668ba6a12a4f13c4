"""A new file that is to replace another, and is open to nobody to whom that was not."""

import contextlib
import os
import stat
from pathlib import Path
from typing import IO

_ACL = "system.posix_acl_access"


def create_in_place_of(old: Path, new: Path) -> IO[bytes]:
    """Create `new`, with the owner, group, mode and access list of `old` if that is a file."""
    if not os.path.isfile(old):
        return new.open("xb")
    # Private at first, since whoever has opened a file keeps it through a change of its mode.
    file = open(new, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
    with contextlib.suppress(OSError):  # some file systems have no permissions
        _copy_permissions(old, file.fileno())
    return file


def _copy_permissions(old: Path, descriptor: int) -> None:
    status = old.stat()
    mode = status.st_mode & 0o777
    try:
        os.fchown(descriptor, -1, status.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # which were granted to another group
    with contextlib.suppress(OSError):
        os.removexattr(descriptor, _ACL)  # the folder's default
    with contextlib.suppress(OSError):
        os.setxattr(descriptor, _ACL, os.getxattr(old, _ACL))
    os.fchmod(descriptor, mode)
    os.fchown(descriptor, status.st_uid, -1)  # last, since only root may give a file away

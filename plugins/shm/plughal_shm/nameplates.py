"""Servers' names. Each is a file with an address and a process id, which lives as a bundle does."""

import os

import numpy as np

from hal.errors import AlreadyExistsError
from plughal_shm import locks
from plughal_shm.draft import Draft, no_fork
from plughal_shm.folder import SERVER_SUFFIX, Folder, file_name, folder_path

_MOST_BYTES = 100


class Nameplate:
    def __init__(self, name: str, address: str) -> None:
        with no_fork, Folder(folder_path()) as folder:
            self._draft = draft = Draft(folder, file_name(name, SERVER_SUFFIX), replace=False)
        try:
            draft.write(0, [np.frombuffer(f"{address} {os.getpid()}".encode(), np.uint8)])
            draft.commit(persist=False)
        except BaseException as error:
            draft.release()
            if isinstance(error, AlreadyExistsError):
                raise AlreadyExistsError(
                    f"A server named {name!r} is running already. Stop it, or pick another name."
                ) from None
            raise

    def close(self) -> None:
        self._draft.release()


def address_of(name: str) -> tuple[str, int] | None:
    with no_fork, Folder(folder_path()) as folder:
        if (opened := folder.open(file_name(name, SERVER_SUFFIX))) is None:
            return None
        with opened as descriptor:
            if not locks.has_publisher(descriptor):
                return None
            address, _, pid = (
                os.read(descriptor, _MOST_BYTES).decode(errors="replace").partition(" ")
            )
            return (address, int(pid)) if pid.isdecimal() else None

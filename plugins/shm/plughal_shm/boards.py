"""Boards. Each is a file that lives as a bundle does, and a seat is a lock on one of its bytes."""

import itertools
import mmap
import os
import weakref
import zlib

from hal.plugin import Bytes, Descriptor, hookimpl
from plughal_shm import locks, system
from plughal_shm.draft import Draft
from plughal_shm.folder import BOARD_SUFFIX, Folder, folder_path
from plughal_shm.holds import no_fork


class Board:
    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor, self.seat = descriptor, 0
        self.draft: Draft | None = None
        _open.add(self)

    def map(self) -> Bytes:
        # Not through its own descriptor, since a mapping would keep the seat in a forked child.
        with Descriptor(os.open(f"/proc/self/fd/{self.descriptor.fileno()}", os.O_RDWR)) as file:
            nbytes = os.fstat(file).st_size
            return system.Mapping(file, nbytes, system.READ_WRITE, mmap.MAP_SHARED).array()

    def close(self) -> None:
        self.descriptor.close()
        if self.draft is not None:
            self.draft.release()


class BoardHooks:
    @hookimpl
    def hal_post_board(self, key: str, data: Bytes) -> tuple[Board, Bytes]:
        file = _file_of(key)
        with system.explained("post a board", len(data)), no_fork, Folder(folder_path()) as folder:
            _collect_boards(folder)
            draft = Draft.new(folder, file, replace=False)
            try:
                draft.write(0, [data])
                draft.commit(persist=False)
                opened = folder.open(file)
                assert opened is not None
                (board := Board(opened)).draft = draft
                return board, board.map()
            except BaseException:
                draft.release()
                raise

    @hookimpl
    def hal_open_board(self, key: str) -> tuple[Board, Bytes, int] | None:
        with system.explained("open a board"), no_fork, Folder(folder_path()) as folder:
            if (opened := folder.open(_file_of(key))) is None:
                return None
            board, descriptor = Board(opened), opened.fileno()
            if not locks.has_publisher(descriptor):
                board.close()
                return None
            board.seat = next(n for n in itertools.count(1) if locks.try_seat(descriptor, n))
            return board, board.map(), board.seat

    @hookimpl
    def hal_is_seated(self, board: Board, seat: int) -> bool:
        with system.explained("look at a board"), no_fork:
            if (descriptor := board.descriptor.fileno()) < 0:
                return False
            if seat == 0:
                return locks.has_publisher(descriptor)
            return seat == board.seat or locks.is_seated(descriptor, seat)

    @hookimpl
    def hal_leave_board(self, board: Board) -> None:
        with no_fork:
            board.close()


def _file_of(key: str) -> bytes:
    """A key may be longer than a file's name."""
    text = key.encode()
    return b"%08x-%s" % (zlib.crc32(text), text[-200:].replace(b"/", b"-")) + BOARD_SUFFIX


def _collect_boards(folder: Folder) -> None:
    """Or a server that is restarted after each crash would fill the folder."""
    for file, descriptor in folder.files(suffixes=(BOARD_SUFFIX,)):
        folder.collect(file, descriptor)


def _close_inherited() -> None:
    for board in list(_open):
        board.descriptor.close()


_open = weakref.WeakSet[Board]()
os.register_at_fork(after_in_child=_close_inherited)

"""Which commands last wrote and used each byte of a block.

The runs of bytes that have the same past are the leaves of a balanced tree, and each node above
them sums up its leaves. So asking about a range, or noting a use of it, visits a number of nodes
that is logarithmic in the number of runs. A node never changes: a note makes a new root.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

#: For each of some `Progress`es, the last of its commands that matters. Never changed once made.
Marks: TypeAlias = dict[Any, int]

_NONE: Marks = {}
_MIN_CREDIT = 32


class Progress:
    """How far a series of commands has got. They are numbered upwards from 1."""

    def __init__(self) -> None:
        self.finished = 0
        #: Like `finished`, but it stops short of the first command that may have failed.
        self.sound = 0


def have_finished(marks: Marks) -> bool:
    return _covers(_NONE, marks, False)


class History:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._root = _leaf(0, nbytes, _NONE, _NONE)
        #: How many more notes may come before a compaction, whose cost they have paid for.
        self._credit = _MIN_CREDIT

    def conflicts(self, start: int, stop: int, writing: bool) -> Marks:
        """The commands that an access to these bytes must come after."""
        return _conflicts(self._root, start, stop, writing)

    def note(self, start: int, stop: int, mark: Marks, writing: bool) -> None:
        """A write comes after all that it conflicts with, so it stands for those as well."""
        self._root = root = _noted(self._root, start, stop, mark, writing)
        if root.height:
            self._credit -= 1
            if self._credit < 0:
                self._compact()

    def unwritten(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a range that have no writer."""
        runs = _leaves(self._root, start, stop, [])
        return [(max(run.start, start), min(run.stop, stop)) for run in runs if not run.writers]

    def _compact(self) -> None:
        """Forget finished commands, but for writers that failed, and join equal neighbours."""
        runs: list[_Node] = []
        for run in _leaves(self._root, 0, self.nbytes, []):
            start = run.start
            writers, users = _union(run.writers, _NONE, True), _union(run.users, _NONE, False)
            last = runs[-1] if runs else None
            if last is not None and last.writers == writers and last.users == users:
                start = last.start
                runs.pop()
            runs.append(_leaf(start, run.stop, writers, users))
        self._root, self._credit = _built(runs, 0, len(runs)), len(runs) + _MIN_CREDIT


class _Node:
    __slots__ = ("height", "left", "readers", "right", "start", "stop", "users", "writers")

    if TYPE_CHECKING:
        start: int
        stop: int
        #: 0 for a leaf, which has no `left`, `right` or `readers`.
        height: int
        left: "_Node"
        right: "_Node"
        #: The last writers of its bytes, and all of their users from then on.
        writers: Marks
        users: Marks
        #: Those that have read all of its bytes, and that the nodes below it do not know of yet.
        readers: Marks


def _leaf(start: int, stop: int, writers: Marks, users: Marks) -> _Node:
    node = _Node()
    node.start, node.stop, node.height = start, stop, 0
    node.writers, node.users = writers, users
    return node


def _parent(left: _Node, right: _Node) -> _Node:
    writers = _merged(left.writers, right.writers, True)
    node = _leaf(left.start, right.stop, writers, _merged(left.users, right.users, False))
    node.height = max(left.height, right.height) + 1
    node.left, node.right, node.readers = left, right, _NONE
    return node


def _read(node: _Node, readers: Marks) -> _Node:
    """The same node, after a read of all of its bytes."""
    if not readers:
        return node
    read = _leaf(node.start, node.stop, node.writers, _merged(node.users, readers, False))
    if node.height:
        read.height, read.left, read.right = node.height, node.left, node.right
        read.readers = _merged(node.readers, readers, False)
    return read


def _left(node: _Node) -> _Node:
    return _read(node.left, node.readers)


def _right(node: _Node) -> _Node:
    return _read(node.right, node.readers)


def _conflicts(node: _Node, start: int, stop: int, writing: bool) -> Marks:
    if not node.height or (start <= node.start and node.stop <= stop):
        return node.users if writing else node.writers
    found = node.readers if writing else _NONE
    if start < node.left.stop:
        found = _merged(found, _conflicts(node.left, start, stop, writing), not writing)
    if stop > node.right.start:
        found = _merged(found, _conflicts(node.right, start, stop, writing), not writing)
    return found


def _noted(node: _Node, start: int, stop: int, mark: Marks, writing: bool) -> _Node:
    if start <= node.start and node.stop <= stop:
        return _leaf(node.start, node.stop, mark, mark) if writing else _read(node, mark)
    if node.height:
        left, right = _left(node), _right(node)
    else:
        cut = start if start > node.start else stop
        left = _leaf(node.start, cut, node.writers, node.users)
        right = _leaf(cut, node.stop, node.writers, node.users)
    if start < left.stop:
        left = _noted(left, start, stop, mark, writing)
    if stop > right.start:
        right = _noted(right, start, stop, mark, writing)
    return _joined(left, right)


def _joined(left: _Node, right: _Node) -> _Node:
    """An AVL tree of two others, in as many steps as their heights differ."""
    if left.height > right.height + 1:
        left, right = _left(left), _joined(_right(left), right)
    elif right.height > left.height + 1:
        left, right = _joined(left, _left(right)), _right(right)
    if right.height > left.height + 1:
        inner, outer = _left(right), _right(right)
        if inner.height > outer.height:
            return _parent(_parent(left, _left(inner)), _parent(_right(inner), outer))
        return _parent(_parent(left, inner), outer)
    if left.height > right.height + 1:
        outer, inner = _left(left), _right(left)
        if inner.height > outer.height:
            return _parent(_parent(outer, _left(inner)), _parent(_right(inner), right))
        return _parent(outer, _parent(inner, right))
    return _parent(left, right)


def _leaves(node: _Node, start: int, stop: int, found: list[_Node]) -> list[_Node]:
    if start < node.stop and node.start < stop:
        if node.height:
            _leaves(_left(node), start, stop, found)
            _leaves(_right(node), start, stop, found)
        else:
            found.append(node)
    return found


def _built(runs: list[_Node], first: int, last: int) -> _Node:
    if last - first == 1:
        return runs[first]
    middle = (first + last) // 2
    return _parent(_built(runs, first, middle), _built(runs, middle, last))


def _merged(first: Marks, second: Marks, are_writers: bool) -> Marks:
    """With one stream, it is always one of the two."""
    if first is second or _covers(second, first, are_writers):
        return second
    return first if _covers(first, second, are_writers) else _union(first, second, are_writers)


def _covers(marks: Marks, others: Marks, are_writers: bool) -> bool:
    for progress, command in others.items():
        if _matters(progress, command, are_writers) and command > marks.get(progress, 0):
            return False
    return True


def _union(first: Marks, second: Marks, are_writers: bool) -> Marks:
    found: Marks = {}
    for marks in (first, second):
        for progress, command in marks.items():
            if _matters(progress, command, are_writers) and command > found.get(progress, 0):
                found[progress] = command
    return found


def _matters(progress: Progress, command: int, is_writer: bool) -> bool:
    """A writer that has failed is kept, so that its failure follows the data."""
    return command > (progress.sound if is_writer else progress.finished)

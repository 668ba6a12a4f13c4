"""Numbers in shared memory. The twin of words.pxi.

Each is a float64, which counts exactly up to 2**53, and which a processor reads or writes whole.
`add` is atomic between threads but not between processes, so only one process adds to a number.
"""

from hal._locks import RLock
from hal._native.terms import Array


class Words:
    def __init__(self, view: Array) -> None:
        self.move_to(view)

    def move_to(self, view: Array) -> None:
        """From now on, the numbers are those in these bytes."""
        if len(view) % 8 or not view.flags.writeable:
            raise ValueError("The buffer does not hold whole words that can be written.")
        self.view, self._words = view, view.data.cast("d")

    def get(self, index: int) -> float:
        return self._words[index]

    def put(self, index: int, value: float) -> None:
        self._words[index] = value

    def add(self, index: int, amount: float) -> None:
        self._words[index] += amount

    def total(self, start: int, stop: int) -> float:
        return sum(self._words[start:stop], 0.0)


class LockedWords(Words):
    """For a free-threaded build, where neither `+=` nor slicing a memoryview is one step."""

    def move_to(self, view: Array) -> None:
        super().move_to(view)
        self._lock = RLock()  # afresh, since a fork may have left it held

    def add(self, index: int, amount: float) -> None:
        with self._lock:
            super().add(index, amount)

    def total(self, start: int, stop: int) -> float:
        with self._lock:
            return super().total(start, stop)

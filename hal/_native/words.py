"""Numbers in shared memory. The twin of words.pxi.

Each is a float64, which counts exactly up to 2**53, and which a processor reads or writes whole.
`add` is not atomic between processes, so a number that is added to has one writer.
"""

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

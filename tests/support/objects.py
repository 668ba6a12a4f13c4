"""Classes that workers can import, which are no plain containers."""

import collections
import dataclasses
import enum


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Like a transformers output: its items are those of its fields that are not None."""

    logits: object = None
    loss: object = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


class Graph:
    def __init__(self, edges, name):
        self.edges, self.name = edges, name


def register_graph():
    import hal

    hal.register(Graph, lambda graph: [graph.edges, graph.name], lambda tree: Graph(*tree))


class Box:
    def __init__(self, content):
        self.content = content


class Labelled(dict):
    label = None


class PickyError(KeyError):
    """Its pickle does not load, since its arguments are not those of its constructor."""

    __slots__ = ("code",)

    def __init__(self, code, *, colour):
        super().__init__(f"code {code}", "more")
        self.code, self.colour = code, colour


class MissingError(FileNotFoundError):
    pass

"""Classes to put in trees."""

import collections
import dataclasses

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    weight: object
    name: str = "layer"

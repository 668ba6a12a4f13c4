"""From Python 3.14 on, an annotation may name what does not exist as the program runs."""

import sys

import pytest

from support.processes import run_python

pytestmark = [
    pytest.mark.quick,
    pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy"),
]


def test_a_kernel_and_a_batched_method_may_have_them():
    printed = run_python("""
        def fill(out: Missing, value: Missing, *, step: Missing = 1):
            out[:] = value + step

        class Model:
            @hal.batched
            def twice(self, values: Missing) -> Model:
                return [2 * value for value in values]

        with hal.open("shm") as device, hal.spawn(Model) as worker:
            out = device.zeros(2, "i4")
            device.stream().launch(device.kernel(python=fill), 1, writes=out, scalars={"value": 3})
            print(out.numpy(), worker.call("twice", 4))
    """)
    assert printed == "[4 4] 8\n"


def test_a_scripts_functions_and_classes_may_have_them():
    printed = run_python("""
        import abc, dataclasses, functools, typing

        @dataclasses.dataclass
        class Node(abc.ABC):
            value: Missing
            rest: Node | None = None

        class Pair(typing.NamedTuple):
            first: Missing
            second: int

        class Settings:
            size: int

        def logged(function):
            @functools.wraps(function)
            def wrapper(*args):
                return function(*args)
            return wrapper

        @logged
        def total(node: Missing) -> Missing:
            return node.value + total(node.rest) if node else 0

        def work(node: Node, *, scale: Missing = 2):
            return Pair(Node(scale * total(node)), 0), typing.get_type_hints(Settings)

        with hal.Executor(1) as pool:
            print(*pool.submit(work, Node(1, Node(2))).result())
    """)
    assert printed == "Pair(first=Node(value=6, rest=None), second=0) {'size': <class 'int'>}\n"

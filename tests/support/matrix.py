"""Which of tox's environments run a test. They select by markers alone."""

import configparser
import shlex
import subprocess
import sys
from collections import defaultdict

import pytest

from support.processes import TESTS

#: Each set of markers that a collected test has, with one such test.
COLLECTED = pytest.StashKey[dict[frozenset[str], str]]()


def is_unasked(markers, expression):
    """Some tests run only if `-m` names their marker."""
    return any(name in markers and name not in expression for name in ("soak", "sanitized"))


def selects(expression, markers):
    """A marker expression is also one of Python's."""
    names = defaultdict(bool, dict.fromkeys(markers, True))
    return eval(expression, {}, names) and not is_unasked(markers, expression)


def commands_of(*selection):
    """The words of each command, in the environments that tox selects by these arguments."""
    command = [sys.executable, "-m", "tox", "config", "--colored=no", "-k", "commands", *selection]
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(subprocess.check_output(command, cwd=TESTS.parent, text=True))
    lines = (line for each in parser.values() for line in each.get("commands", "").splitlines())
    return [shlex.split(line) for line in lines if line]


def without_environment(collected, commands):
    expressions = [words[words.index("-m") + 1] for words in commands if "-m" in words]
    return [
        test
        for markers, test in collected.items()
        if not any(selects(expression, markers) for expression in expressions)
    ]

"""An object for workers to serve."""

import ctypes
import os
import resource
import time
import weakref
from pathlib import Path

import numpy as np

import hal


class BadBatchError(Exception):
    pass


living = weakref.WeakSet()


class Tally:
    def __init__(self, total):
        self.total = total
        living.add(self)

    def add(self, amount):
        self.total += amount
        return self.total

    def twin(self):
        return hal.remote(Tally(self.total))

    def touch_at_death(self, path):
        weakref.finalize(self, Path(path).touch)


class Service:
    def __init__(self, *args, **kwargs):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.made_with = args, kwargs
        self.kept = []

    def __call__(self, value):
        return value + 1

    def constructor_arguments(self):
        return self.made_with

    def echo(self, tree):
        return tree

    def arguments(self, /, *args, **kwargs):
        return args, kwargs

    def keep(self, tree):
        self.kept.append(tree)

    def all_kept(self):
        return self.kept

    def forget(self):
        self.kept.clear()

    def tallies(self, *totals):
        return {"tallies": [hal.remote(Tally(total)) for total in totals]}

    def add_in_place(self, array, amount):
        array += amount
        return array

    def full(self, count, value):
        return np.full(count, value, np.int64)

    def evaluate(self, expression, argument=None):
        return eval(expression, {**globals(), "hal": hal, "x": argument})

    def execute(self, statement):
        exec(statement, globals())

    def pid(self):
        return os.getpid()

    def sleep(self, seconds):
        time.sleep(seconds)
        return seconds

    def block(self, folder, result=None):
        """Say that it has started, and wait to be let go."""
        Path(folder, "started").touch()
        while not Path(folder, "go").exists():
            time.sleep(0.002)
        return result

    def log(self, path, line, crash=False):
        with open(path, "a") as file:
            print(line, file=file)
        if crash:
            self.segfault()
        return line

    def note(self, path, array):
        self.log(path, array[0])
        return array

    def segfault(self):
        ctypes.string_at(0)

    def fork_and_segfault(self, path):
        # Not os.fork, whose handlers would close the channel in the child.
        libc = ctypes.PyDLL(None)
        if (child := libc.fork()) == 0:
            libc.sleep(600)
            libc._exit(0)
        os.setpgid(child, child)  # or it would end with the worker
        Path(path).write_text(str(child))
        self.segfault()

    def hold_the_interpreter(self):
        print("holding", flush=True)
        ctypes.PyDLL(None).sleep(600)

    def _private(self):
        return "secret"

"""Publishers, readers, a server, clients, a worker and an isolated device, killed at random.

Each checks all that it gets, and exits if that is wrong or an error is not the promised one.
"""

import collections
import contextlib
import ctypes
import logging
import mmap
import os
import random
import signal
import time

import numpy as np

import hal
from hal.ipc.server import reserve
from hal.testing.kernels import Kernels
from support import programs
from support.processes import fork, holdings, wait_for_holdings, wait_until
from support.service import Service

_NAMES = "left", "right"
_PR_SET_CHILD_SUBREAPER = 36


def _stamped(chance):
    stamp, size = chance.randrange(1 << 62), chance.choice((1, 500, 20_000, 300_000))
    return {"stamp": stamp, "sizes": [size, 3], "arrays": [np.full(size, stamp), np.full(3, stamp)]}


def _check(tree, stamp=None):
    assert stamp in (None, tree["stamp"])
    assert [len(array) for array in tree["arrays"]] == tree["sizes"]
    assert all((array == tree["stamp"]).all() for array in tree["arrays"])
    return tree


def _call_and_keep(client, chance, kept):
    sent = [_stamped(chance) for _ in range(3)]
    futures = [client.submit("echo", tree) for tree in sent[1:]]
    kept.append(_check(client.call("echo", sent[0]), sent[0]["stamp"]))
    for tree, future in zip(sent[1:], futures):
        _check(future.result(), tree["stamp"])
    _check(kept[0])


def publisher(chance):
    while True:
        name, options = chance.choice(_NAMES), {"persist": chance.random() < 0.2}
        with contextlib.suppress(hal.AlreadyExistsError):
            bundle = hal.publish(name, _stamped(chance), replace=chance.random() < 0.8, **options)
            chance.choice((bundle.close, hal.gc, lambda: hal.unlink(name, missing_ok=True), int))()  # noqa: B023
        yield


def reader(chance):
    kept = collections.deque(maxlen=3)
    while True:
        with contextlib.suppress(hal.NotFoundError):
            kept.append(_check(hal.attach(chance.choice(_NAMES))))
            _check(kept[0])
            yield


def server(chance):
    device = hal.open("shm")
    running = hal.Server(Service(), "service", threads=chance.choice((1, 2))).start()
    while True:
        if not running.clients:
            device.pool.trim()
        yield time.sleep(0.01)


def client(chance):
    kept, device = collections.deque(maxlen=3), hal.open("shm")
    while True:
        with contextlib.suppress(hal.WorkerDiedError), hal.connect("service", timeout=None) as peer:
            for _ in range(20):
                _call_and_keep(peer, chance, kept)
                with contextlib.suppress(hal.NotFoundError):
                    _check(peer.call("echo", hal.attach(chance.choice(_NAMES))))
                _check(device.get(peer.call("echo", device.put(_stamped(chance)))))
                assert peer.call("tallies", 5)["tallies"][0].call("add", 1) == 6
                yield


def parent(chance):
    kept = collections.deque(maxlen=3)
    logging.getLogger("hal").setLevel(logging.ERROR)  # it warns of a restart
    with hal.spawn(Service, restart=True) as worker:
        while True:
            with contextlib.suppress(hal.WorkerDiedError):
                _call_and_keep(worker, chance, kept)
                yield worker.pid


def device_user(chance):
    while True:
        with contextlib.suppress(hal.DeviceLostError), hal.open("shm", isolated=True) as device:
            kernels = Kernels(device)
            while True:
                programs.use_device(device, kernels)
                _check(device.get(device.put(_stamped(chance))))
                yield device.pid


class Actor:
    def __init__(self, role, chance):
        self.role, self._chance = role, chance
        #: The rounds that it has finished, and the id of its own child.
        self._board = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        self.start()

    def start(self):
        seed, self._board[1] = self._chance.random(), 0
        self.pid = fork(lambda: self._act(random.Random(seed)))

    def _act(self, chance):
        for child in self.role(chance):
            self._board[:] = self._board[0] + 1, child or 0
            time.sleep(chance.random() / 500)

    @property
    def rounds(self):
        return int(self._board[0])

    def await_progress(self):
        rounds = self.rounds
        wait_until(lambda: self.rounds > rounds + 1 or self._check_alive())

    def _check_alive(self):
        assert os.waitpid(self.pid, os.WNOHANG) == (0, 0), f"a {self.role.__name__} has failed"

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert os.waitpid(self.pid, 0)[1] == signal.SIGKILL, f"a {self.role.__name__} has failed"

    def kill_its_child(self):
        self.await_progress()
        time.sleep(self._chance.random() / 200)
        os.kill(int(self._board[1]), signal.SIGKILL)


def storm(kills, seed):
    """Return how many of each kind were killed, and how many rounds were checked."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that an orphan would be seen
    chance, killed = random.Random(seed), collections.Counter()
    roles = server, publisher, publisher, reader, reader, client, client, parent, device_user
    actors = [Actor(role, chance) for role in roles]
    try:
        for count in range(kills):
            victim = chance.choice(actors)
            if victim.role in (parent, device_user) and chance.random() < 0.7:
                victim.kill_its_child()
                killed["worker" if victim.role is parent else "isolated device"] += 1
                continue
            if chance.random() < 0.7:  # and otherwise it may still be starting
                victim.await_progress()
            time.sleep(chance.random() / 100)
            victim.kill()
            victim.start()
            killed[victim.role.__name__] += 1
            for actor in actors if count % 100 == 99 else ():
                actor.await_progress()
        for actor in actors:
            actor.await_progress()
        rounds = sum(actor.rounds for actor in actors[1:])
        while len(actors) > 1:
            actors.pop().kill()
        # The server has what it inherited, its listener, name and reserve, and its own threads.
        descriptors = holdings()["descriptors"] + 1 + reserve._KEPT
        most = {"descriptors": descriptors, "mappings": 1, "threads": 4}
        wait_for_holdings(most, actors[0].pid)
    finally:
        for actor in actors:
            with contextlib.suppress(OSError, AssertionError):
                actor.kill()
    _check_nothing_is_left()
    return dict(killed), rounds


def _check_nothing_is_left():
    with contextlib.suppress(ChildProcessError):
        wait_until(lambda: os.waitpid(-1, os.WNOHANG) is None)
    for name in _NAMES:
        hal.unlink(name, missing_ok=True)
    hal.gc()
    assert [file for _, _, files in os.walk(os.environ["HAL_SHM_DIR"]) for file in files] == []

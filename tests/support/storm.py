"""Publishers, readers, a server, clients, workers, replicas and a device, killed at random.

Each checks all that it gets, and exits if that is wrong or an error is not the promised one.
"""

import asyncio
import collections
import contextlib
import ctypes
import itertools
import logging
import mmap
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import hal
from hal._facade import inner_of
from hal.ipc.server import reserve
from hal.plugin.discovery import host_hooks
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


class Ledgered(Service):
    """Each call brings a number, which must never be seen twice, in any process."""

    def __init__(self):
        super().__init__()
        self._folder = os.environ["STORM_FOLDER"]

    def once(self, number):
        # Making a folder is atomic, and fails if a call has been run before.
        os.mkdir(f"{self._folder}/{number}")
        return number

    async def later(self, number):
        await asyncio.sleep(0.001)
        return self.once(number)

    @hal.batched(max_size=4, wait=0.001)
    def together(self, numbers):
        return list(map(self.once, numbers))

    def items(self, number, count):
        self.once(number)
        for index in range(count):
            yield np.full(1 + index % 3 * 10_000, index)

    async def aitems(self, number, count):
        for item in self.items(number, count):
            yield item

    def linger(self, number):
        while not hal.cancelled():
            time.sleep(0.001)
        return self.once(number)


def _settle(future, number):
    """A call gives its own number, or else says truly whether it may have run."""
    if future.cancelled():
        assert not _has_run(number)
    elif isinstance(error := future.exception(), hal.WorkerDiedError):
        assert error.started or not _has_run(number)
    else:
        assert future.result() == number


def _has_run(number):
    return os.path.exists(f"{os.environ['STORM_FOLDER']}/{number}")


def _use_everything(endpoint, chance):
    futures = {}
    for method in chance.choices(("once", "later", "together", "together", "linger"), k=12):
        number = chance.randrange(1 << 62)
        try:
            futures[number] = future = endpoint.submit(method, number)
        except hal.OverloadedError:
            assert not _has_run(number)
        else:
            if method == "linger":
                time.sleep(chance.random() / 1000)
                future.cancel()
    for number, future in futures.items():
        _settle(future, number)
    with contextlib.suppress(hal.WorkerDiedError, hal.OverloadedError):
        method, wanted = chance.choice(("items", "aitems")), chance.choice((5, 41))
        with endpoint.call(method, chance.randrange(1 << 62), 40) as items:
            found = [item[-1] for item in _in_order(itertools.islice(items, wanted))]
        assert found == list(range(min(wanted, 40)))
        endpoint.ping(None)
        assert 0 <= (stats := endpoint.stats()).errors <= stats.calls


def _in_order(items):
    """Checks each as it comes, so that a loss is found even if an error follows it."""
    for index, item in enumerate(items):
        assert (item == index).all()
        yield item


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


def learner(chance):
    device = hal.open("shm")
    while True:
        name, is_resident = _NAMES[0], chance.random() < 0.1
        persist = not is_resident and chance.random() < 0.1
        where = device if is_resident else None
        hal.publish(name, _stamped(chance), replace=True, persist=persist, device=where)
        yield


def _versions():
    watch, version = hal.watch(_NAMES[0]), 0
    for tree in watch:
        assert version < (version := watch.version)
        yield _check(tree)


def follower(chance):
    """It mostly moves on, so that pages are reused, and keeps a version now and then."""
    kept = collections.deque(maxlen=2)
    for tree in _versions():
        if chance.random() < 0.2:
            kept.append(tree)
        for each in kept:
            _check(each)
        yield


def forker(chance):
    versions = _versions()
    while True:
        held = [next(versions)]
        pid = fork(lambda held=held: (time.sleep(0.01), _check(held[0])))
        held.clear()
        next(versions)  # so that only the child has it
        assert os.waitpid(pid, 0)[1] == 0
        yield


def copier(chance):
    """Its mapping is copy-on-write, as torch's is, and most of its pages are never copied."""
    while True:
        if (data := host_hooks().hal_attach(_NAMES[0], True)) is not None:
            data[-1] ^= 1
            before = data.copy()
            time.sleep(0.01)
            assert np.array_equal(data, before)
            yield


def referrer(chance):
    """It has let go of a version by the time that its worker looks at it."""
    with hal.spawn(Service) as worker:
        for tree in _versions():
            worker.call("keep", tree)
            del tree
            time.sleep(0.005)
            _check(*worker.call("all_kept"))
            worker.call("forget")
            yield


def device_follower(chance):
    device = hal.open("shm")
    for tree in hal.watch(_NAMES[0], device=device):
        _check(device.get(tree))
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


def fleet(chance):
    logging.getLogger("hal").setLevel(logging.ERROR)
    while True:  # each takes the name over from the last, which then ends by itself
        options = {"replicas": 2, "threads": chance.choice((1, 2)), "max_queued": 16}
        running = hal.Server(Ledgered, "fleet", replace=True, **options).start()
        for _ in range(chance.randrange(100, 1000)):
            time.sleep(0.005)
            yield chance.choice(inner_of(running)._keepers).pid


def fleet_client(chance):
    with hal.connect("fleet", timeout=None, reconnect=True) as peer:
        while True:
            yield _use_everything(peer, chance)


def replicator(chance):
    logging.getLogger("hal").setLevel(logging.ERROR)
    with hal.spawn(Ledgered, replicas=2, max_queued=8) as worker:
        while True:
            _use_everything(worker, chance)
            yield chance.choice(worker.pids)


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
        # A replica that is waiting to be replaced has its dead predecessor's id.
        child = int(self._board[1])
        if _is_child(child, self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)


def _is_child(pid, parent):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1] == str(parent)
    except OSError:
        return False


#: The roles that have a process of their own to be killed, and what that is called.
_CHILDREN = {
    parent: "worker",
    device_user: "isolated device",
    fleet: "a server's replica",
    replicator: "a worker's replica",
}
_ROLES = {
    "sharing": (server, publisher, publisher, reader, reader, client, client, parent, device_user),
    "serving": (fleet, fleet_client, fleet_client, replicator),
    "versions": (learner, learner, follower, forker, copier, referrer, device_follower),
}


def storm(kills, seed, kind):
    """Return how many of each kind were killed, and how many rounds were checked."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STORM_FOLDER"] = folder
        return _storm(kills, seed, _ROLES[kind])


def _storm(kills, seed, roles):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that an orphan would be seen
    chance, killed = random.Random(seed), collections.Counter()
    actors = [Actor(role, chance) for role in roles]
    try:
        for count in range(kills):
            victim = chance.choice(actors)
            if victim.role in _CHILDREN and chance.random() < 0.7:
                victim.kill_its_child()
                killed[_CHILDREN[victim.role]] += 1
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
        if check := {fleet: _check_fleet_is_idle, server: _check_server_is_bare}.get(roles[0]):
            check(actors)
    finally:
        for actor in actors:
            with contextlib.suppress(OSError, AssertionError):
                actor.kill()
    _check_nothing_is_left()
    return dict(killed), rounds


def _check_server_is_bare(actors):
    while len(actors) > 1:
        actors.pop().kill()
    # It has what it inherited, its listener, name, board and reserve, and its own threads.
    descriptors = holdings()["descriptors"] + 2 + reserve._KEPT
    wait_for_holdings({"descriptors": descriptors, "mappings": 3, "threads": 4}, actors[0].pid)


def _check_fleet_is_idle(actors):
    """The calls and streams of clients that have been killed must all end."""
    while len(actors) > 1:
        actors.pop().kill()
    with hal.connect("fleet", timeout=30, reconnect=True) as peer:
        wait_until(lambda: (stats := peer.stats()).running == stats.queued == 0)
    wait_until(lambda: sum(_is_child(pid, actors[0].pid) for pid in os.listdir("/proc")) == 2)


def _check_nothing_is_left():
    with contextlib.suppress(ChildProcessError):
        wait_until(lambda: os.waitpid(-1, os.WNOHANG) is None)
    for name in _NAMES:
        hal.unlink(name, missing_ok=True)
    hal.gc()
    assert [file for _, _, files in os.walk(os.environ["HAL_SHM_DIR"]) for file in files] == []

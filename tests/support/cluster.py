"""A real Dask cluster, in network and mount namespaces of its own.

A test cannot enter those, so its body is sent to a process that was started in them.
"""

import asyncio
import base64
import contextlib
import fcntl
import logging
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import cloudpickle
import dask
import distributed

UNSHARE = ["unshare", "--net", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
#: Given to everything that listens. Dask would otherwise work out its own by a route to outside.
LOOPBACK = "127.0.0.1"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SETTINGS = {
    # Workers are forked from one process that has done the imports.
    "distributed.worker.multiprocessing-method": "forkserver",
    "distributed.worker.profile.enabled": False,
}


class Host:
    """A shared-memory folder of a fixed size."""

    def __init__(self, path, mebibytes):
        self.path = path
        path.mkdir()
        self._mount("-t", "tmpfs", "-o", f"size={mebibytes}m", "none")

    def resize(self, mebibytes):
        self._mount("-o", f"remount,size={mebibytes}m", "none")

    def files(self):
        return sorted(file.name for file in self.path.glob("plughal-*/*"))

    def used(self):
        space = os.statvfs(self.path)
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def _mount(self, *options):
        subprocess.run(["mount", *options, self.path], check=True)


class Cluster:
    """A scheduler and a client, to which a test adds hosts and workers."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(dir=os.environ["HAL_SHM_DIR"]))
        self._local = distributed.LocalCluster(
            n_workers=0,
            host=LOOPBACK,
            protocol="tcp",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
            silence_logs=logging.CRITICAL,
        )
        self.scheduler, self.address = self._local.scheduler, self._local.scheduler_address
        self.client = self.connect()
        self._nannies = []

    def connect(self):
        return distributed.Client(self.address, set_as_default=False)

    def add_host(self, workers, mebibytes=64):
        host = Host(self._folder / str(len(os.listdir(self._folder))), mebibytes)
        self.add_workers(host, workers)
        return host

    def add_workers(self, host, count):
        """Each has a nanny, which starts another if it dies."""

        async def start():
            return await distributed.Nanny(
                self.address,
                host=LOOPBACK,
                nthreads=1,
                memory_limit=0,
                dashboard=False,
                dashboard_address=f"{LOOPBACK}:0",
                local_directory=self._folder / "scratch",
                silence_logs=logging.CRITICAL,
                env={"HAL_SHM_DIR": str(host.path)},
            )

        self._nannies += self._together([start] * count)

    def workers(self):
        return list(self.client.nthreads())

    def on_each_worker(self, task, *arguments):
        """Run a real task on each, and return the results."""
        futures = [
            self.client.submit(task, *arguments, workers=[address], pure=False)
            for address in self.workers()
        ]
        return self.client.gather(futures)

    def close(self):
        """The workers go first, all at once, while the client still has its bundles."""
        self._together([nanny.close for nanny in self._nannies])
        self._nannies.clear()
        self.client.close()
        # Dask would spend 30 s trying to reach a scheduler that has been shut down.
        patience = "30s" if self.scheduler.status.name == "running" else "10ms"
        with dask.config.set({"distributed.comm.timeouts.connect": patience}):
            self._local.close()

    def _together(self, functions):
        async def run():
            return await asyncio.gather(*(function() for function in functions))

        return self._local.sync(run) if functions else []


def bytes_sent():
    """All that has crossed this namespace's loopback."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def run_in(process, body):
    """Have the process that runs `serve` call `body(cluster)`, and fail if that does."""
    print(base64.b64encode(cloudpickle.dumps(body)).decode(), file=process.stdin, flush=True)
    reply = process.stdout.readline()
    assert reply, "the cluster's process has died"
    if failure := base64.b64decode(reply).decode():
        raise AssertionError(failure)


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    dask.config.set(_SETTINGS | {"temporary-directory": os.environ["HAL_SHM_DIR"]})
    for line in sys.stdin:
        failure = ""
        try:
            with contextlib.closing(Cluster()) as cluster:
                pickle.loads(base64.b64decode(line))(cluster)
        except BaseException:
            failure = traceback.format_exc()
        print(base64.b64encode(failure.encode()).decode(), file=replies, flush=True)

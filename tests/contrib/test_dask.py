"""One copy of a tree on each host of a real Dask cluster."""

import asyncio
import collections
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from unittest import mock

import cloudpickle
import ml_dtypes
import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same
from support.pages import code_of
from support.processes import TESTS, background_python, run_python, wait_until
from support.readers import file_at
from support.trees import Point

pytestmark = pytest.mark.dask
distributed = pytest.importorskip("distributed", reason="Dask is not installed")

from support.cluster import LOOPBACK, UNSHARE, bytes_sent, run_in  # noqa: E402

MIB = 1 << 20
SIZE = 10 * MIB
PAGE = TESTS.parent / "docs/dask.md"


@pytest.fixture(scope="module")
def namespace():
    """The process that has the namespaces."""
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "none", "/dev/shm"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user may not make network and mount namespaces")
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with tempfile.TemporaryDirectory(prefix="plughal-test-", dir="/dev/shm") as folder:
        prefix = [*UNSHARE, "env", f"HAL_SHM_DIR={folder}", f"TMPDIR={folder}"]
        with background_python("import support.cluster as c; c.serve()", prefix) as process:
            yield process
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def on_a_cluster(body):
    def test(namespace):
        run_in(namespace, body)

    return test


def weights(value=1, nbytes=SIZE):
    return {"w": np.full(nbytes, value, "u1")}


def value_of(bundle):
    """What a task finds in the bundle, by handle or by name."""
    try:
        return int(hal.attach(bundle)["w"][-1])
    except hal.NotFoundError:
        return None


def file_of(bundle):
    array = bundle.attach()["w"]
    return file_at(array.ctypes.data)


def keep_for_ever(name):
    sys.kept = hal.attach(name)


def copies_sent(since):
    return round((bytes_sent() - since) / SIZE)


def kill(cluster, pids):
    """Kill workers, and wait until their nannies have replaced them."""
    before = set(cluster.workers())
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(
        lambda: len(now := set(cluster.workers())) == len(before) and len(now - before) == len(pids)
    )


@on_a_cluster
def test_a_tree_crosses_once_to_each_host_and_its_workers_map_one_file(cluster):
    hosts, start = [cluster.add_host(3), cluster.add_host(2)], bytes_sent()
    with hal.dask_publish(cluster.client, "model", weights(7)) as bundle:
        assert copies_sent(start) == 1 + len(hosts)  # the first is to the scheduler
        assert cluster.on_each_worker(value_of, "model") == [7] * 5
        files = collections.Counter(cluster.on_each_worker(file_of, bundle))
        assert [files[str(*host.path.glob("*/model.bundle"))] for host in hosts] == [3, 2]
        assert all(SIZE < bundle.nbytes < host.used() < SIZE + MIB for host in hosts)
        cluster.on_each_worker(lambda arrived: arrived.close(), bundle)
        assert cluster.on_each_worker(value_of, bundle) == [7] * 5
        assert copies_sent(start) == 1 + len(hosts)
    assert [(host.files(), host.used()) for host in hosts] == [([], 0)] * 2
    assert cluster.on_each_worker(value_of, bundle) == [None] * 5


@on_a_cluster
def test_workers_and_hosts_that_join_later_have_it_before_their_first_task(cluster):
    hal.dask_publish(cluster.client, "model", weights(7))
    waiting, start = cluster.client.submit(value_of, "model"), bytes_sent()
    host = cluster.add_host(2)
    assert (waiting.result(), copies_sent(start)) == (7, 1)
    cluster.add_workers(host, 1)
    assert (cluster.on_each_worker(value_of, "model"), copies_sent(start)) == ([7] * 3, 1)
    cluster.add_host(1)
    assert (cluster.on_each_worker(value_of, "model"), copies_sent(start)) == ([7] * 4, 2)


@on_a_cluster
def test_it_outlasts_the_worker_that_fetched_it_and_is_sent_again_only_if_all_die(cluster):
    host = cluster.add_host(1)
    hal.dask_publish(cluster.client, "model", weights(7))
    first, start = cluster.on_each_worker(os.getpid), bytes_sent()
    cluster.add_workers(host, 1)
    kill(cluster, first)
    assert (cluster.on_each_worker(value_of, "model"), copies_sent(start)) == ([7, 7], 0)
    kill(cluster, cluster.on_each_worker(os.getpid))
    assert (cluster.on_each_worker(value_of, "model"), copies_sent(start)) == ([7, 7], 1)
    cluster.client.restart()
    assert cluster.on_each_worker(value_of, "model") == [7, 7]
    assert host.used() < SIZE + MIB


@on_a_cluster
def test_another_worker_takes_over_from_one_that_dies_while_it_fetches(cluster):
    host = cluster.add_host(2)

    def arm(flag):
        class Assassin:
            @hal.plugin.hookimpl
            def hal_write(self, offset):
                if offset and not flag.exists():
                    flag.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.armed = hal.plugin.wrap(Assassin())
        sys.armed.__enter__()

    cluster.on_each_worker(arm, flag := host.path / "killed")
    hal.dask_publish(cluster.client, "model", weights(7))
    assert flag.exists()
    wait_until(lambda: len(cluster.workers()) == 2)
    assert cluster.on_each_worker(value_of, "model") == [7, 7]
    assert host.used() < SIZE + MIB


@pytest.mark.parametrize("first", ["workers", "scheduler"])
def test_the_end_of_a_cluster_leaves_nothing_though_tasks_kept_arrays(namespace, first):
    def body(cluster):
        hosts = [cluster.add_host(2), cluster.add_host(1)]
        hal.dask_publish(cluster.client, "model", weights(), persist=True)
        cluster.on_each_worker(keep_for_ever, "model")
        if first == "scheduler":
            cluster.client.shutdown()
            wait_until(lambda: not any(host.files() for host in hosts))
        cluster.close()
        assert [(host.files(), host.used()) for host in hosts] == [([], 0)] * 2

    run_in(namespace, body)


@on_a_cluster
def test_a_bundle_goes_with_its_client_unless_it_persists(cluster):
    host = cluster.add_host(2)
    with cluster.connect() as other:
        fleeting = hal.dask_publish(other, "fleeting", weights(1, 10))
        hal.dask_publish(other, "lasting", weights(2, 10), persist=True).close()
    wait_until(lambda: "fleeting.bundle" not in host.files())
    fleeting.close()
    with pytest.raises(hal.ClosedError, match="client is closed"):
        hal.dask_unlink(other, "lasting")
    assert cluster.on_each_worker(value_of, "lasting") == [2, 2]
    cluster.on_each_worker(keep_for_ever, "lasting")
    hal.dask_unlink(cluster.client, "lasting")
    assert host.files() == []
    assert cluster.on_each_worker(lambda: int(sys.kept["w"].sum())) == [20, 20]
    hal.dask_unlink(cluster.client, "lasting", missing_ok=True)
    with pytest.raises(hal.NotFoundError, match="cluster has no bundle 'lasting'"):
        hal.dask_unlink(cluster.client, "lasting")


@on_a_cluster
def test_a_name_is_taken_until_it_is_replaced(cluster):
    host, client = cluster.add_host(2), cluster.client
    old = hal.dask_publish(client, "model", weights(1))
    before, start = client.submit(value_of, old), bytes_sent()
    with pytest.raises(hal.AlreadyExistsError, match="replace=True"):
        hal.dask_publish(client, "model", weights(2))
    assert (before.result(), copies_sent(start)) == (1, 0)
    with pytest.raises(hal.AlreadyExistsError, match="its publisher holds it"):
        cluster.on_each_worker(hal.publish, "model", None)
    new = hal.dask_publish(client, "model", weights(2), replace=True)
    old.close()
    assert (client.submit(value_of, new).result(), copies_sent(start)) == (2, 2)
    assert host.used() < SIZE + MIB


@on_a_cluster
def test_a_full_host_fails_the_call_and_leaves_every_host_as_it_was(cluster):
    hosts = [cluster.add_host(2), cluster.add_host(2, mebibytes=4)]
    with pytest.raises(hal.OutOfMemoryError, match=r"worker tcp.* needs 10 MiB.* has .* free"):
        hal.dask_publish(cluster.client, "model", weights())
    assert [(host.files(), host.used()) for host in hosts] == [([], 0)] * 2
    hal.dask_publish(cluster.client, "model", weights(1, 10))
    with pytest.raises(hal.OutOfMemoryError):
        hal.dask_publish(cluster.client, "model", weights(2), replace=True)
    assert cluster.on_each_worker(value_of, "model") == [1] * 4


@on_a_cluster
def test_a_late_host_with_no_room_tells_its_tasks_and_recovers(cluster):
    bundle = hal.dask_publish(cluster.client, "model", weights(7))
    host = cluster.add_host(1, mebibytes=4)
    with pytest.raises(hal.OutOfMemoryError, match="'model' needs 10"):
        cluster.on_each_worker(value_of, bundle)
    host.resize(16)
    assert cluster.on_each_worker(value_of, bundle) == [7]
    with pytest.raises(OSError, match="No space"):
        (host.path / "filler").write_bytes(bytes(16 * MIB))
    bundle.close()
    assert host.files() == []


@on_a_cluster
def test_an_upload_that_is_cut_short_is_not_kept(cluster):
    hal.dask_unlink(cluster.client, "model", missing_ok=True)  # which installs the plugin
    catalogue = cluster.scheduler.plugins["plughal"]
    with hal.open("shm") as device:
        tree = [weights(), device.zeros(4, "u1")]

        def append_and_free(**arguments):
            catalogue.append(**arguments)
            tree[1].free()

        cluster.scheduler.handlers["plughal_append"] = append_and_free
        with pytest.raises(hal.ClosedError):
            hal.dask_publish(cluster.client, "model", tree)
    assert (catalogue._uploads, catalogue._entries) == ({}, {})


@on_a_cluster
def test_other_bundles_on_a_host_are_left_alone(cluster):
    host, other = cluster.add_host(1), type(cluster)()
    try:
        other.add_workers(host, 1)
        bundle = hal.dask_publish(cluster.client, "model", weights(1, 10))
        with pytest.raises(hal.AlreadyExistsError, match="Another cluster"):
            hal.dask_publish(other.client, "model", weights(2, 10))
        other.on_each_worker(lambda: hal.publish("model", weights(3, 10), replace=True))
        bundle.close()
        with pytest.raises(hal.AlreadyExistsError, match="its publisher holds it"):
            hal.dask_publish(cluster.client, "model", weights(4, 10))
        assert cluster.on_each_worker(value_of, "model") == [3]
    finally:
        other.close()


@on_a_cluster
def test_any_tree_arrives_whole(cluster):
    cluster.add_host(1)
    wide = np.arange(3 * MIB, dtype="u4").reshape(3, -1)
    tree = {
        "tied": [wide, wide[:]],
        "strided": wide.T,
        7: Point(np.ones(3, ml_dtypes.bfloat16), np.zeros(2, "M8[s]")),
        "odd": [np.zeros((0, 2)), np.array(1.5), None, "text"],
    }
    with hal.open("shm") as device:
        bundle = hal.dask_publish(cluster.client, "n" * 200, tree | {"tensor": device.put(wide[0])})

    def read(bundle):
        found = bundle.attach(allow_pickle=True)
        return found, found["tied"][0] is found["tied"][1], found["strided"].flags.writeable

    [(found, is_tied, is_writable)] = cluster.on_each_worker(read, bundle)
    assert_same(found, tree | {"tensor": wide[0]})
    assert (is_tied, is_writable) == (True, False)


@on_a_cluster
def test_bad_input_is_refused_at_the_caller(cluster):
    host, client = cluster.add_host(1), cluster.client
    with pytest.raises(TypeError, match=r"tree\['w'\] is a builtins.set"):
        hal.dask_publish(client, "model", {"w": set()})
    with pytest.raises(ValueError, match="printable"):
        hal.dask_publish(client, "", 1)
    with pytest.raises(ValueError, match="too long"):
        hal.dask_publish(client, "/" * 200, 1)
    with pytest.raises(TypeError, match=r"distributed\.Client, not a str"):
        hal.dask_publish(cluster.address, "model", 1)

    async def from_a_coroutine():
        async with distributed.Client(cluster.address, asynchronous=True) as other:
            hal.dask_publish(other, "model", 1)

    with pytest.raises(TypeError, match="asynchronous"):
        asyncio.run(from_a_coroutine())
    assert host.files() == []


@on_a_cluster
def test_a_worker_without_plughal_is_an_error_that_does_not_last(cluster):
    cluster.add_host(2)
    hidden = {"hal.contrib.dask.worker": None}
    cluster.client.run(lambda: sys.modules.update(hidden), workers=cluster.workers()[:1])
    with pytest.raises(hal.HalError, match="Install plughal on every worker"):
        hal.dask_publish(cluster.client, "model", weights(1, 10))
    cluster.client.run(lambda: sys.modules.pop(*hidden), workers=cluster.workers()[:1])
    hal.dask_publish(cluster.client, "model", weights(1, 10))
    assert cluster.on_each_worker(value_of, "model") == [1, 1]


@on_a_cluster
def test_a_worker_that_misses_the_news_holds_nobody_up_and_catches_up(cluster):
    cluster.add_host(1)
    hal.dask_publish(cluster.client, "first", None)
    cluster.client.run(lambda dask_worker: bool(dask_worker.handlers.pop("plughal_follow")))
    bundle = hal.dask_publish(cluster.client, "model", weights(7, 10))
    assert cluster.on_each_worker(value_of, "model") == [None]
    assert cluster.on_each_worker(value_of, bundle) == [7]


@on_a_cluster
def test_workers_may_be_threads_of_the_clients_process(cluster):
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": f"{LOOPBACK}:0"}
    with (
        # Such a cluster takes no host, and would look for a route to outside to learn its own.
        mock.patch("distributed.utils._get_ip", return_value=LOOPBACK),
        distributed.Client(processes=False, silence_logs=logging.CRITICAL, **options) as client,
    ):
        bundle = hal.dask_publish(client, "model", tree := weights(7), persist=True)
        tree["w"][...] = 0
        assert list(client.run(value_of, bundle).values()) == [7, 7]
        assert client.submit(value_of, bundle).result() == 7
    assert hal.bundles() == []


@on_a_cluster
def test_the_code_in_the_manual_runs(cluster):
    import dask

    host, names = cluster.add_host(2), {}
    with dask.config.set(scheduler_address=cluster.address):
        exec(code_of(PAGE, "py"), names)
    assert (names["scores"], host.files()) == ([0, 2560, 5120, 7680], [])


def test_dask_is_imported_only_when_used_and_its_absence_is_explained():
    code = """
        sys.modules["distributed"] = None
        try:
            hal.dask_publish(None, "model", 1)
        except ImportError as error:
            print(error)
    """
    assert "`dask` extra" in run_python(code)

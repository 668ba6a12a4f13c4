"""Each kind of process is stopped or killed at each step of its protocol."""

import contextlib
import gc
import itertools
import os
import signal

import numpy as np
import pytest

import hal
from hal.testing.kernels import Kernels
from support import programs
from support.processes import TESTS, fork, holdings, is_running, wait_for_holdings, wait_until
from support.service import Service
from support.steps import signal_at

OLD, NEW = ({"a": np.full(5000, n), "b": np.full(3, n)} for n in (1, 2))


def stopped_at_each_step(work):
    """Run `work` in one child after another, each a step further. Yield a way to kill it."""
    for step in itertools.count():
        pid = fork(lambda step=step: (signal_at(step, signal.SIGSTOP), work()))
        status = os.waitpid(pid, os.WUNTRACED)[1]
        if not os.WIFSTOPPED(status):
            assert (status, step > 3) == (0, True)
            return
        with contextlib.ExitStack() as burial:
            burial.callback(os.waitpid, pid, 0)
            burial.callback(os.kill, pid, signal.SIGKILL)
            yield burial.close


def version_of(name):
    """Which bundle has the name. It must be whole."""
    try:
        tree = hal.attach(name)
    except hal.NotFoundError:
        return None
    arrays = tree.values() if isinstance(tree, dict) else tree[0][1].values()
    (version,) = set(np.concatenate(list(arrays)).tolist())
    return version


def publish_and_close():
    hal.publish("weights", NEW, replace=True).close()


def persist_and_unlink():
    hal.publish("weights", NEW, replace=True, persist=True)
    hal.unlink("weights")


def publish_again_and_again():
    for _ in range(3):
        bundle = hal.publish("weights", NEW, replace=True)
    bundle.close()


def write_records():
    with hal.BundleWriter("weights", replace=True) as writer:
        for array in writer.reserve_dict({"a": (5000, "i8"), "b": (3, "i8")}).values():
            array[:] = 2
        writer.flush()


@pytest.mark.parametrize("is_replacing", [False, True])
@pytest.mark.parametrize(
    "publisher", [publish_and_close, persist_and_unlink, publish_again_and_again, write_records]
)
def test_a_publisher_leaves_a_whole_bundle_or_none(
    publisher, is_replacing, shm_folder, monkeypatch
):
    monkeypatch.setattr("plughal_shm.folder._RENAME_PATIENCE_SECONDS", 0.01)
    seen = set()

    def start_over():
        hal.publish("weights", OLD, replace=True)
        kept = hal.attach("weights")
        if not is_replacing:
            hal.unlink("weights")
        return kept

    kept = start_over()
    for kill in stopped_at_each_step(publisher):
        seen.add(version_of("weights"))
        hal.publish("other", 0).close()
        hal.gc()
        kill()
        seen.add(version_of("weights"))
        assert kept["a"][-1] == 1
        kept = start_over()
        hal.gc()
        assert os.listdir(shm_folder) == ["weights.bundle"] * is_replacing
    assert seen == {None, 2} | ({1} if is_replacing else set())


def test_a_publisher_on_a_device_leaves_a_whole_bundle_or_none(shm_folder, monkeypatch):
    monkeypatch.setattr("plughal_shm.folder._RENAME_PATIENCE_SECONDS", 0.01)
    seen = set()
    with hal.open("shm") as device:
        hal.publish("weights", OLD, device=device)
        for kill in stopped_at_each_step(
            lambda: hal.publish("weights", NEW, replace=True, device=device).close()
        ):
            kill()
            seen.add(version_of("weights"))
            hal.publish("weights", OLD, replace=True, device=device)
        hal.unlink("weights", missing_ok=True)
    hal.gc()
    assert (seen, os.listdir(shm_folder)) == ({None, 1}, [])


def test_a_stopped_publisher_holds_up_its_own_name_at_most_and_says_so(monkeypatch):
    monkeypatch.setattr("plughal_shm.folder._RENAME_PATIENCE_SECONDS", 0.01)
    refusals = []
    hal.publish("weights", OLD)
    for kill in stopped_at_each_step(publish_and_close):
        try:
            hal.publish("weights", OLD, replace=True)
        except hal.HalError as error:
            refusals.append(str(error))
        kill()
        hal.publish("weights", OLD, replace=True)
    assert refusals
    assert all("resume or end it" in message for message in refusals)


def test_a_reader_harms_no_bundle_and_keeps_none(shm_folder):
    def read():
        assert hal.attach("weights")["a"][0] == 1
        hal.gc()

    bundle = hal.publish("weights", OLD)
    for kill in stopped_at_each_step(read):
        assert version_of("weights") == 1
        bundle.close()
        kill()
        assert (version_of("weights"), hal.bundles()) == (None, [])
        hal.gc()
        assert os.listdir(shm_folder) == []
        bundle = hal.publish("weights", OLD)


def visit():
    with hal.connect("service") as client, hal.open("shm") as device:
        programs.use_client(client)
        assert list(client.call("evaluate", "(n for n in range(2))")) == [0, 1]
        programs.use_references(client, device)


def test_a_client_holds_up_no_other_and_leaves_nothing_in_the_server(spawn):
    server = spawn()
    server.call("execute", "server = hal.Server(Service(), 'service').start()")
    visit()
    with hal.connect("service") as other:
        programs.use_client(other)
        wait_until(lambda: server.call("evaluate", "server.clients") == 1)
        before = holdings(server.pid)
        for kill in stopped_at_each_step(visit):
            assert other.call("echo", np.arange(3)).tolist() == [0, 1, 2]
            kill()
            wait_for_holdings(before, server.pid)
            assert other.call("evaluate", "len(living)") == 0
    assert hal.bundles() == []


def test_a_server_fails_its_calls_and_frees_its_name(shm_folder):
    def serve(step):
        signal_at(step, signal.SIGKILL)
        hal.serve(Service(), "service")

    def connect_while_running(pid):
        while is_running(pid):
            with contextlib.suppress(hal.NotFoundError):
                return hal.connect("service", timeout=0.002)
        raise hal.WorkerDiedError

    with hal.open("shm") as device:
        gc.collect()
        before = None
        for step in itertools.count():
            pid = fork(lambda step=step: serve(step))
            try:
                with contextlib.suppress(hal.WorkerDiedError), connect_while_running(pid) as client:
                    programs.use_client(client)
                    programs.use_references(client, device)
            finally:
                os.kill(pid, signal.SIGTERM)
                status = os.waitpid(pid, 0)[1]
            assert status in (0, signal.SIGKILL)
            hal.Server(Service(), "service").close()
            hal.gc()
            assert os.listdir(shm_folder) == []
            device.pool.trim()
            wait_for_holdings(before := before or holdings())
            if status == 0:
                break
    assert step > 50


@pytest.fixture
def doom(tmp_path, monkeypatch):
    """Call it with a step, at whose hook the next process to be spawned dies."""
    (tmp_path / "sitecustomize.py").write_text(
        "import hal.ipc.server.child, pathlib, signal\n"
        "from support.steps import signal_at\n"
        "if (order := pathlib.Path(__file__).with_name('step')).exists():\n"
        "    step = int(order.read_text())\n"
        "    order.unlink()\n"
        "    signal_at(step, signal.SIGKILL, only_hooks=True)\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{TESTS}")
    gc.collect()
    before = holdings()
    yield lambda step: (tmp_path / "step").write_text(str(step))
    wait_for_holdings(before)


#: Each step takes a new interpreter or two, so only the soak tries them all.
STRIDES = pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.soak)])


@STRIDES
def test_a_worker_costs_one_call_at_most_and_none_runs_twice(doom, tmp_path, stride):
    for step in itertools.count(0, stride):
        doom(step)
        (log := tmp_path / "log").write_text("")
        with contextlib.suppress(hal.WorkerDiedError), hal.spawn(Service, restart=True) as worker:
            first = worker.pid
            sizes = 1, 1, programs.LEASED, 1
            futures = [worker.submit("note", str(log), np.full(n, i)) for i, n in enumerate(sizes)]
            failures = [future.exception() for future in futures]
            assert sorted(map(type, filter(None, failures))) in ([], [hal.WorkerDiedError])
            for index, future in enumerate(futures):
                assert log.read_text().count(str(index)) in ((0, 1) if failures[index] else (1,))
                assert failures[index] or set(future.result()) == {index}
            if worker.call("pid") == first:
                break
    del futures, future, failures
    assert step > 15


@STRIDES
def test_an_isolated_device_gives_right_results_or_is_lost(doom, stride):
    for step in itertools.count(0, stride):
        doom(step)
        errors = hal.BackendUnavailableError, hal.DeviceLostError
        with contextlib.suppress(*errors), hal.open("shm", isolated=True) as device:
            programs.use_device(device, Kernels(device))
            break
    assert step > 30

"""Running out of room is an error with the sizes, and never a signal."""

import os
import subprocess
import textwrap

import numpy as np
import pytest

import hal
from plughal_shm import headroom
from support.processes import run_python

MIB = 1 << 20
_UNSHARE = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@pytest.fixture
def in_small_folder(shm_folder):
    """Run code with a 64 MiB tmpfs as its shared memory, in a mount namespace of its own."""
    mount = 'mount -t tmpfs -o size=64m none "$HAL_SHM_DIR" && exec "$@"'
    prefix = [*_UNSHARE, "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    used = "import shutil\nused = lambda: shutil.disk_usage(os.environ['HAL_SHM_DIR']).used\n"
    return lambda code: run_python(used + textwrap.dedent(code), prefix)


def test_a_bundle_too_large_for_its_folder_is_refused_with_both_sizes(in_small_folder):
    code = """
        try:
            hal.publish("big", np.ones(100 << 20, "u1"))
        except hal.OutOfMemoryError as error:
            print(error)
        print(used(), hal.bundles())
    """
    message, left = in_small_folder(code).splitlines()
    assert "'big' needs 100 MiB" in message
    assert "has 64 MiB free" in message
    assert left == "0 []"


def test_a_folder_that_fills_during_the_write_gives_the_same_error(in_small_folder):
    code = """
        filler = os.path.join(os.environ["HAL_SHM_DIR"], "filler")

        class Rival:
            @hal.plugin.hookimpl
            def hal_write(self):
                np.ones(40 << 20, "u1").tofile(filler)

        try:
            with hal.plugin.wrap(Rival()):
                hal.publish("big", np.ones(40 << 20, "u1"))
        except hal.OutOfMemoryError as error:
            print(error)
        os.unlink(filler)
        print(used(), hal.bundles())
    """
    message, left = in_small_folder(code).splitlines()
    assert "needs 40 MiB" in message
    assert "has 24 MiB free" in message
    assert left == "0 []"


def test_dead_bundles_are_collected_when_space_runs_short(in_small_folder):
    code = """
        hal.publish("first", 0)
        if os.fork() == 0:
            hal.publish("dead", np.ones(40 << 20, "u1"))
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
        print(used() >> 20)
        hal.publish("new", np.ones(50 << 20, "u1"))
        print(used() >> 20)
    """
    assert in_small_folder(code).split() == ["40", "50"]


def test_a_full_folder_refuses_records_and_servers_but_not_workers_or_readers(in_small_folder):
    code = """
        from support.service import Service
        writer = hal.BundleWriter("records")
        writer.write_array(np.ones(4096, "u1"))
        full = hal.publish("full", np.ones((64 << 20) - used() - 4096, "u1"))
        for attempt in (
            lambda: writer.reserve_array(1 << 20, "u1"),
            lambda: writer.write_array(np.ones(1 << 20, "u1")),
            lambda: hal.Server(Service(), "service"),
            lambda: hal.publish("small", 0),
        ):
            try:
                attempt()
            except hal.OutOfMemoryError as error:
                print("0 bytes free" in str(error))
        with hal.spawn(Service) as worker:
            print(worker.call("echo", hal.attach("full") + 1)[-1])
        full.close()
        writer.flush()
        print(len(hal.attach("records")))
    """
    assert in_small_folder(code).split() == [*["True"] * 4, "2", "1"]


@pytest.fixture(params=["v1", "v2"])
def limited(request, tmp_path, monkeypatch):
    """Stand-in cgroup files: a parent group has 20 MiB unused, and 10 more in cached files."""
    if request.param == "v2":
        line, group, prefix = "0::/pod/app", tmp_path / "pod", ""
        limit, usage = "memory.max", "memory.current"
    else:
        line, group, prefix = "4:memory:/pod/app", tmp_path / "memory/pod", "total_"
        limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
    (group / "app").mkdir(parents=True)
    (group / "app" / limit).write_text("max\n")
    (group / limit).write_text(f"{100 * MIB}\n")
    (group / usage).write_text(f"{80 * MIB}\n")
    (group / "memory.stat").write_text(f"{prefix}inactive_file {10 * MIB}\nshmem {MIB}\n")
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(headroom, "_PROC", tmp_path)
    monkeypatch.setattr(headroom, "_CGROUPS", tmp_path)
    headroom.untouched.clear()  # other tests' tensors


@pytest.mark.usefixtures("limited")
def test_a_cgroup_limit_is_an_error_and_not_a_kill(shared_worker):
    too_large, fits = np.zeros(40 * MIB, "u1"), np.zeros(25 * MIB, "u1")
    with hal.open("shm") as device:
        for attempt in (
            lambda array: hal.publish("big", array),
            device.put,
            shared_worker.proxy.echo,
        ):
            with pytest.raises(hal.OutOfMemoryError, match=r"needs 4\d MiB.*pod has 30 MiB free"):
                attempt(too_large)
            assert attempt(fits).nbytes >= fits.nbytes


def test_more_than_the_machine_has_is_an_error():
    with hal.open("shm") as device, pytest.raises(hal.OutOfMemoryError, match="free"):
        device.empty(1 << 50, "u1")


def test_129_mib_of_host_memory_takes_about_129_mib():
    code = """
        from support.processes import status_bytes
        device = hal.open("shm")
        stream = device.stream()
        stream.launch(device.kernel(python=dict), 1)  # its thread reserves a stack and a heap
        stream.synchronize()
        before = status_bytes("VmSize"), status_bytes("VmRSS")
        tensor = device.zeros(129 << 20, "u1", kind="host", stream=stream)
        stream.synchronize()
        print(status_bytes("VmSize") - before[0] >> 20, status_bytes("VmRSS") - before[1] >> 20)
        tensor.free()
        print(status_bytes("VmRSS") - before[1] >> 20)
    """
    reserved, used, after_free = map(int, run_python(code).split())
    assert 128 <= reserved <= 133
    assert 127 <= used <= 133
    assert after_free <= 4


@pytest.mark.usefixtures("limited")
def test_many_small_requests_are_checked_against_the_limit_too(tmp_path):
    usage = next(path for path in tmp_path.rglob("memory.*") if path.read_text() == f"{80 * MIB}\n")
    tensors = []
    with hal.open("shm") as device, pytest.raises(hal.OutOfMemoryError):  # noqa: PT012
        for count in range(1, 40):
            tensors.append(device.put(np.ones(MIB, "u1")))
            usage.write_text(f"{(80 + count) * MIB}\n")
    assert len(tensors) == 30


@pytest.mark.usefixtures("limited")
def test_pages_that_are_not_yet_touched_count_against_the_limit():
    with hal.open("shm") as device:
        first = device.empty(20 * MIB, "u1")
        with pytest.raises(hal.OutOfMemoryError, match="besides 20 MiB of tensors not yet written"):
            device.empty(20 * MIB, "u1")
        first.write(np.ones(20 * MIB, "u1"))  # from here on it is the kernel's to count
        assert device.empty(20 * MIB, "u1").nbytes == 20 * MIB

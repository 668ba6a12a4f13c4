"""What objects say about themselves, and what is logged."""

import ast
import contextlib
import logging
import os
import signal

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.plugin import Descriptor, Memory
from support.processes import TESTS, is_running, run_python, wait_until
from support.service import Service

ROOT = TESTS.parent
#: It needs an extra, so its own tests make one.
NOT_MADE = {hal.OnnxModel}


class Twice(hal.Operator):
    def outputs(self, x):
        return x

    def run(self, call, x):
        call.out.copy_from(x)


def device_objects(device):
    """Each, with something that its repr must say."""
    stream, tensor, name = device.stream(), device.zeros((2, 3), "f4"), device.info.id
    with stream.capture() as capture:
        tensor.fill(1)
    resource = stream.resource
    return [
        (device, name),
        (device.info, "Host memory"),
        (device.pool, name),
        (device.transfers, name),
        (device.kernel(python=np.negative), "negative"),
        (tensor, "float32 (2, 3)"),
        (tensor.spec, "(2, 3)"),
        (stream, name),
        (stream.record(), name),
        (capture, name),
        (resource, name),
        (resource.build_static(Twice(), tensor), "Twice"),
        (resource.build_dynamic(Twice()), "Twice"),
        (hal.OperatorCall(stream, resource, None, None, tensor, None), "(2, 3)"),
    ]


def other_objects(stack, worker):
    use = stack.enter_context
    use(writer := hal.BundleWriter("records")).write_array(np.ones(2))
    return [
        (use(writer.flush()), "'records'"),
        (writer, "'records'"),
        (use(hal.BundleReader("records")), "'records'"),
        (use(hal.watch("records")), "'records'"),
        (hal.bundles()[0], "'records'"),
        (use(worker), "Service"),
        (worker.proxy, "Service"),
        (use(hal.Executor(1)), "of 1 worker"),
        (use(worker.call("tallies", 1)["tallies"][0]), "Tally"),
        (hal.remote([]), "list"),
        (use(worker.call("evaluate", "(n for n in range(99))")), "'evaluate'"),
        (stats := worker.stats(), "calls="),
        (stats.replicas[0], str(worker.pid)),
        (stats.latencies["tallies"], "p99="),
        (use(hal.Server(Service(), "ranker").start()), "'ranker'"),
        (use(hal.connect("ranker")), "'ranker'"),
        (hal.Bounded(77), "77"),
        (Twice(), "Twice"),
        (hal.OnnxSpec("ids", "tensor(int64)", np.dtype("i8"), (1,)), "'ids'"),
        (Memory(1000), "1,000 bytes"),
        (Descriptor(-1), "closed"),
    ]


def assert_described(objects):
    for each, words in objects:
        assert words in repr(each)
        assert " at 0x" not in repr(each)


def test_every_public_class_describes_its_objects_open_and_closed(spawn):
    with contextlib.ExitStack() as stack:
        objects = device_objects(stack.enter_context(hal.open("shm")))
        objects += other_objects(stack, spawn())
        assert_described(objects)
    assert_described(objects)
    classes = {each for name in hal.__all__ if isinstance(each := getattr(hal, name), type)}
    unmade = {cls for cls in classes if not any(isinstance(each, cls) for each, _ in objects)}
    assert {cls for cls in unmade if not issubclass(cls, Exception)} == NOT_MADE
    assert all("__repr__" in vars(cls) for cls in NOT_MADE)


def test_the_objects_of_a_device_that_has_died_describe_themselves():
    with hal.open("shm", isolated=True) as device:
        objects = device_objects(device)
        device.empty(1 << 20, "u1").fill(1)  # dropped while in use, so the pool would ask about it
        os.kill((proxy := inner_of(device).hooks.owner).pid, signal.SIGKILL)
        with pytest.raises(hal.DeviceLostError):
            wait_until(proxy.hal_check)
        for _ in range(2):  # before and after the core hears of it
            assert_described(objects)
            with pytest.raises(hal.DeviceLostError):
                device.stream().synchronize()


def test_the_library_prints_nothing():
    # What `sys.exit("words")` in a worker prints, and the commands.
    allowed = "hal/ipc/server/child.py", "hal/cli/"
    paths = [*ROOT.glob("hal/**/*.py"), *ROOT.glob("plugins/*/plughal_*/*.py")]
    printing = {
        str(path.relative_to(ROOT))
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("print", "sys.std"))
    }
    assert printing
    assert [path for path in printing if not path.startswith(allowed)] == []


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "hal")
    return lambda words: [each.levelname for each in caplog.records if words in each.getMessage()]


def test_a_kill_and_a_restart_are_logged(spawn, logged):
    worker = spawn(restart=True, call_timeout=0.05)
    pid = worker.pid
    with pytest.raises(hal.CallTimeoutError):
        worker.call("sleep", 600)
    assert logged(f"Killing worker {pid}") == ["INFO"]
    assert logged(f"Worker {pid} was killed by SIGKILL and is being restarted") == ["INFO"]


def test_a_restart_that_fails_no_call_is_a_warning(spawn, logged):
    worker = spawn(restart=True)
    os.kill(pid := worker.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    assert worker.call("pid") != pid
    assert logged("is being restarted") == ["WARNING"]


def test_collecting_dead_bundles_is_logged(logged):
    run_python("hal.publish('left', np.ones(9)); os._exit(0)")
    assert logged(f"Collected {hal.gc()} bytes") == ["INFO"]


def test_a_backend_that_is_passed_over_is_logged(install_backend, only_these_backends, logged):
    install_backend("broken", source="import no_such_driver")
    source = (ROOT / "examples/disk_backend/plughal_disk/__init__.py").read_text()
    install_backend("disk", source=f"{source}\nPlugin = DiskBackend")
    with hal.open() as device:
        assert device.info.id == "shm:0"
    assert (logged("backend 'broken'"), logged("over disk:0")) == (["WARNING"], ["INFO"])

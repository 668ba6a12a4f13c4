"""What is special to an isolated device. The conformance suite has the rest."""

import enum
import os
import signal
import threading
import time

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.comparing import assert_same
from hal.testing.watching import hook_calls
from support.processes import is_running, open_descriptors, run_python, wait_until
from support.variants import VARIANTS, prepare

pytestmark = pytest.mark.hazards
NAMES = [name for name in VARIANTS if name.endswith("-isolated")]


@pytest.fixture(params=[pytest.param(name, marks=VARIANTS[name].marks) for name in NAMES])
def backend(request):
    return prepare(request, request.param)


def test_after_a_death_every_wait_raises_and_the_device_opens_again(backend, monkeypatch):
    # A process that is slow to die, as on a busy machine, would pass for one that is only slow.
    monkeypatch.setattr("hal.isolated.proxy._CHECK_SECONDS", 60)
    waits = [
        "stream.synchronize()",
        "event.done",
        "tensor.numpy()",
        "device.get([tensor, tensor[0]])",
    ]
    for first in waits:
        with hal.open(backend) as device:
            stream, tensor = device.stream(), device.put(np.ones(4))
            names = {"device": device, "stream": stream, "tensor": tensor, "event": stream.record()}
            assert tensor.numpy().sum() == 4
            os.kill(device.pid, signal.SIGKILL)
            for wait in (first, *waits, "device.zeros(1, 'u1')"):
                with pytest.raises(hal.DeviceLostError, match=r"SIGKILL.*Open the device again"):
                    eval(wait, names)


def test_a_kernel_that_crashes_costs_only_the_device():
    def crash():
        import ctypes
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    with hal.open("shm", isolated=True) as device, hal.open("shm", isolated=True) as other:
        (stream := device.stream()).launch(device.kernel(python=crash), 1)
        with pytest.raises(hal.DeviceLostError, match="SIGSEGV"):
            stream.synchronize()
        assert other.put(np.ones(3)).numpy().sum() == 3


def test_a_stopped_process_lets_a_wait_time_out_and_ctrl_c_in(assert_ctrl_c_ends):
    with hal.open("shm", isolated=True) as device:
        stream, tensor = device.stream(), device.zeros(4, "u4")
        os.kill(device.pid, signal.SIGSTOP)
        try:
            tensor.fill(1, stream=stream)
            with pytest.raises(TimeoutError):
                stream.synchronize(0.1)
            assert_ctrl_c_ends(stream.synchronize)
        finally:
            os.kill(device.pid, signal.SIGCONT)
        assert tensor.numpy().all()


def test_commands_are_batched():
    with hal.open("shm", isolated=True) as device:
        tensor = device.zeros(500, "u4")
        with hook_calls("send") as messages:
            for index in range(500):
                tensor[index].fill(index)
            assert_same(tensor.numpy(), np.arange(500, dtype="u4"))
        assert len(messages) < 25


def test_a_kernels_failure_and_a_bad_kernel_keep_their_types():
    with hal.open("shm", isolated=True) as device:
        (stream := device.stream()).launch(device.kernel(python=lambda: 1 / 0), 1)
        with pytest.raises(hal.KernelError, match="ZeroDivisionError"):
            stream.synchronize()
        with pytest.raises(TypeError, match="kernel cannot be sent"):
            device.kernel(python=threading.Lock().acquire)
        with pytest.raises(hal.OutOfMemoryError):
            device.empty(1 << 50, "u1", "storage")
        with pytest.raises(BufferError, match="isolated"):
            np.from_dlpack(device.zeros(1, "u1", "host"))
        assert device.put(np.ones(3)).numpy().sum() == 3


def test_a_backend_that_cannot_share_the_hosts_memory_is_mirrored(install_backend):
    install_backend("plain", "support.lazy_backend:PlainBackend")
    with hal.open("plain:1", isolated=True) as device:
        assert "hal_capture" not in inner_of(device).hooks.present
        tree = [np.arange(count) for count in (1, 1000, 1 << 20)]
        assert_same(device.get(device.put(tree)), tree)


def test_the_process_ends_with_the_device():
    closed, dropped = (hal.open("shm", isolated=True) for _ in range(2))
    pids = closed.pid, dropped.pid
    assert (closed.isolated, os.getpid() in pids) == (True, False)
    closed.close()
    assert not is_running(pids[0])
    del dropped
    wait_until(lambda: not is_running(pids[1]))


def test_no_backend_but_the_hosts_is_loaded_in_the_application(install_backend):
    install_backend("lazy", "support.lazy_backend:LazyBackend")
    code = """
        device = hal.open(isolated=True)
        device.stream().launch(device.kernel(python=time.sleep), 1, scalars=[0.05])
        print("support.lazy_backend" in sys.modules, hal.open("lazy", isolated=True).info.id)
    """
    assert run_python(code) == "False lazy:0\n"


def test_a_backend_that_cannot_run_raises_as_it_would_here(install_backend):
    install_backend("crash", source="import os; os._exit(9)")
    with pytest.raises(hal.BackendUnavailableError, match="exited with code 9"):
        hal.open("crash", isolated=True)
    with pytest.raises(hal.ConfigError, match="Did you mean 'shm'"):
        hal.open("smh", isolated=True)
    with pytest.raises(hal.BackendUnavailableError, match="no device 7"):
        hal.open("shm:7", isolated=True)


def test_isolation_is_set_as_a_backend_is(tmp_path, monkeypatch):
    def is_isolated(**options):
        with hal.open("shm", **options) as device:
            return device.isolated

    monkeypatch.chdir(tmp_path)
    (tmp_path / "hal.toml").write_text("isolated = true")
    assert (is_isolated(), is_isolated(isolated=False)) == (True, False)
    for text, expected in (("", True), (" Off ", False), ("0", False), ("TRUE", True)):
        monkeypatch.setenv("HAL_ISOLATED", text)
        assert is_isolated() == expected
    monkeypatch.setenv("HAL_ISOLATED", "maybe")
    with pytest.raises(hal.ConfigError, match="HAL_ISOLATED"):
        is_isolated()
    monkeypatch.delenv("HAL_ISOLATED")
    for text in ('isolated = "true"', "isolate = true", "isolated = True"):
        (tmp_path / "hal.toml").write_text(text)
        with pytest.raises(hal.ConfigError, match=r"hal\.toml"):
            is_isolated()


def test_a_failure_on_another_stream_is_not_lost_to_a_slow_answer(monkeypatch):
    with hal.open("shm", isolated=True) as device:
        x, y, first, second = (
            device.zeros(4, "u1"),
            device.zeros(4, "u1"),
            device.stream(),
            device.stream(),
        )
        first.launch(device.kernel(python=lambda _: 1 / 0), 1, writes=x)
        y.copy_from(x, stream=second)
        hooks, polls = inner_of(device).hooks, iter([False] * 3)
        sync = hooks.hal_sync
        monkeypatch.setattr(
            hooks,
            "hal_sync",
            lambda e, t: sync(e, t) if t else next(polls, None) is None and sync(e, 1),
        )
        with pytest.raises(hal.KernelError):
            second.synchronize()


def test_a_launch_starts_without_a_wait_and_takes_an_enum(tmp_path):
    mode = enum.IntEnum("Mode", ["A"]).A
    with hal.open("shm", isolated=True) as device:
        kernel = device.kernel(python=lambda n: (tmp_path / str(n)).touch())
        time.sleep(0.01)
        device.stream().launch(kernel, 1, scalars=[mode])
        wait_until((tmp_path / "1").exists)


def test_a_hung_process_is_killed_when_an_exception_leaves_the_block():
    def hang():
        with hal.open("shm", isolated=True) as device:
            pids.append(device.pid)
            (stream := device.stream()).launch(device.kernel(python=time.sleep), 1, scalars=[600])
            stream.synchronize(0.05)

    pids = []
    with pytest.raises(TimeoutError):
        hang()
    assert not is_running(pids[0])


def test_its_memory_takes_no_descriptors():
    with hal.open("shm", isolated=True) as device:
        tensors, before = [device.empty(2 << 20, "u1")], open_descriptors()
        tensors += [device.empty(2 << 20, "u1") for _ in range(20)]
        assert open_descriptors() <= before

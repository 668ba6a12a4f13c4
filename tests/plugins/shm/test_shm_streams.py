"""The host backend's streams, and Python kernels."""

import os
import signal
import threading

import numpy as np
import pytest

import hal
from support.processes import forked, run_python, wait_until


@pytest.fixture
def device():
    with hal.open("shm") as device:
        yield device


@pytest.fixture
def gate(device):
    """A kernel that runs until it is let go."""
    started, release = threading.Event(), threading.Event()
    yield device.kernel(python=lambda *_: (started.set(), release.wait())), started, release
    release.set()


def test_a_launch_runs_in_the_background_and_beside_other_streams(device, gate):
    kernel, started, release = gate
    slow, other, tensor = device.stream(), device.stream(), device.zeros(4, "u1")
    slow.launch(kernel, 1, writes=tensor)
    started.wait()
    tensor.write(np.ones(4, "u1"))
    assert not device.zeros(8 << 20, "u1", stream=other).numpy().any()
    with pytest.raises(TimeoutError):
        slow.synchronize(0.01)
    release.set()
    assert set(tensor.numpy()) == {1}


@pytest.mark.parametrize(("nbytes", "in_background"), [(4096, False), (4 << 20, True)])
def test_only_a_large_copy_goes_to_another_thread(device, monkeypatch, nbytes, in_background):
    from plughal_shm import device as module

    span, threads = module._span, set()
    monkeypatch.setattr(module, "_span", lambda *a: threads.add(threading.get_ident()) or span(*a))
    source, target = device.put(np.ones(nbytes, "u1")), device.empty(nbytes, "u1")
    target.copy_from(source)
    assert target.numpy().all()
    assert (threads != {threading.get_ident()}) == in_background


def test_a_kernels_exception_sticks_to_its_stream_and_to_what_it_wrote(device):
    stream, (earlier, source, target) = device.stream(), device.put([np.ones(2) for _ in range(3)])
    stream.launch(device.kernel(python=np.negative), 2, reads=source, writes=earlier)
    before = stream.record()
    stream.launch(device.kernel(python=np.copyto), 2, reads=source, writes=target)
    for wait in (stream.synchronize, stream.synchronize, target.numpy):
        with pytest.raises(hal.KernelError, match=r"ValueError.*read-only") as caught:
            wait()
        assert isinstance(caught.value.__cause__, ValueError)
    before.synchronize()
    assert device.get([earlier, source])[0].tolist() == [-1, -1]


def test_a_kernel_that_waits_for_its_own_stream_fails_instead_of_hanging(device):
    stream = device.stream()
    stream.launch(device.kernel(python=stream.synchronize), 1)
    with pytest.raises(hal.KernelError, match="its own stream"):
        stream.synchronize()


def test_ctrl_c_ends_a_wait_and_harms_nothing(device, gate, assert_ctrl_c_ends):
    kernel, _, release = gate
    stream, tensor = device.stream(), device.zeros(4 << 20, "u1")
    stream.launch(kernel, 1, writes=tensor)
    for wait in (stream.synchronize, tensor.numpy, device.close):
        assert_ctrl_c_ends(wait)
    release.set()
    tensor.fill(2)
    assert tensor.numpy().min() == 2


def test_a_forked_child_finishes_queued_copies_but_not_a_running_kernel(device, gate):
    kernel, started, release = gate
    stream, touched = device.stream(), device.zeros(4, "u1")
    stream.launch(kernel, 1, writes=touched)
    started.wait()
    filled = device.empty(256 << 20, "u1")
    filled.fill(3)

    def child():
        assert filled[-5:].numpy().tolist() == [3] * 5
        with pytest.raises(hal.KernelError, match="forked"):
            touched.numpy()

    with forked(child):
        release.set()
    assert not touched.numpy().any()


def test_work_that_is_queued_at_exit_runs():
    code = """
        device = hal.open("shm")
        stream = device.stream()
        stream.launch(device.kernel(python=lambda: (time.sleep(0.1), print("kernel"))), 1)
        stream.callback(lambda: print("callback"))
    """
    assert run_python(code) == "kernel\ncallback\n"


def test_no_thread_outlives_its_device():
    before = set(threading.enumerate())
    with hal.open("shm") as device:
        for stream in [device.stream() for _ in range(5)]:
            stream.launch(device.kernel(python=dict), 1)
            stream.callback(dict)
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    "forms", [{"python": "text"}, {"glsl": b"bytes"}, {"spirv": "kernel.spv"}, {"entry": 1}]
)
def test_a_form_of_the_wrong_type_is_refused(device, forms):
    with pytest.raises(TypeError, match=f"{next(iter(forms))} must be"):
        device.kernel(**{"python": len, **forms})


@pytest.mark.parametrize("work", ["launch", "read", "callback"])
def test_interrupts_at_random_moments_leave_no_lock_held_and_no_count_wrong(work):
    code = f"""
        import random, threading
        sys.unraisablehook = lambda _: None  # an interrupt inside a finalizer
        def interrupt_now(*_):
            global is_armed
            is_armed = False
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt_now)
        device, chance = hal.open("shm"), random.Random(0)
        stream, small, large = device.stream(), device.zeros(4, "u4"), device.zeros(1 << 21, "u1")
        idle, slow = device.kernel(python=len), lambda t: (time.sleep(0.05), t.fill(42))
        work = {{
            "launch": lambda: stream.launch(idle, 1, writes=small),
            "read": large.numpy,
            "callback": lambda: (stream.callback(int), small.numpy(stream=stream)),
        }}[{work!r}]

        def keep_working():  # on 3.13, an interrupt at a loop's end escapes a `try` around the loop
            while is_armed:
                work()

        interrupts = []  # whose tracebacks keep their frames alive
        while len(interrupts) < 300:
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(2e-5, 6e-4))
                keep_working()
            except (KeyboardInterrupt, RuntimeError) as interrupt:  # the second from Thread.start
                interrupts.append(interrupt)
            stream.synchronize(30)

        def finish():
            stream.launch(device.kernel(python=slow), 1, writes=small)
            print(small.numpy()[0])
            device.close()

        (thread := threading.Thread(target=finish)).start()
        thread.join()
    """
    assert run_python(code) == "42\n"


def test_a_signal_handler_may_close_the_device_during_a_large_read(device, gate):
    kernel, _, release = gate
    tensor = device.zeros(4 << 20, "u1")
    device.stream().launch(kernel, 1, writes=tensor)

    def handle(*_):
        device.close()
        release.set()
        raise SystemExit

    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(SystemExit):  # noqa: PT012
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            tensor.numpy()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert tensor.freed


def test_work_runs_in_the_callers_thread_when_no_other_can_be_started(device, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert not device.zeros(2 << 20, "u1").numpy().any()


def test_done_callbacks_run_before_exit():
    code = """
        device = hal.open("shm")
        stream, tensor = device.stream(), device.zeros(1, "u1")
        stream.launch(device.kernel(python=lambda _: time.sleep(0.1)), 1, writes=tensor)
        device.get_async(tensor).add_done_callback(lambda f: (time.sleep(0.1), print(f.result())))
    """
    assert run_python(code) == "[0]\n"


def test_a_forked_child_goes_on_without_its_parents_pending_reads(device, gate):
    kernel, started, release = gate
    slow, tensor = device.stream(), device.zeros(4, "u1")
    slow.launch(kernel, 1)
    started.wait()
    future = device.get_async(tensor, stream=slow)

    def child():
        tensor.fill(1)
        assert device.get_async(tensor).result(30).all()

    with forked(child):
        release.set()
    assert not future.result(30).any()

"""Few descriptors or threads, many threads, a stopped peer, a fork, and an exit in mid-work."""

import concurrent.futures
import contextlib
import gc
import itertools
import os
import resource
import signal
import sys
import threading

import numpy as np
import pytest

import hal
from hal.testing.kernels import Kernels
from support import programs
from support.processes import (
    forked,
    holdings,
    is_running,
    run_python,
    wait_for_holdings,
    wait_until,
)
from support.service import Service


@contextlib.contextmanager
def spare_descriptors(count):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for number in taken:
            os.close(number)


def call_and_lend(client):
    with client, hal.open("shm") as device:
        programs.use_client(client)
        programs.use_references(client, device)


def use_device(**options):
    with hal.open("shm", **options) as device:
        programs.use_device(device, Kernels(device))
        programs.use_device_in_background(device)


PROGRAMS = {
    "bundles": programs.use_bundles,
    "server": lambda: programs.use_server("another"),
    "client": lambda: call_and_lend(hal.connect("service")),
    "worker": lambda: call_and_lend(hal.spawn(Service)),
    "device": use_device,
    "isolated": lambda: use_device(isolated=True),
}


@pytest.fixture(scope="module")
def server_process():
    with hal.spawn(Service) as worker:
        yield worker


@pytest.fixture
def service(server_process):
    """A named server in another process."""
    folder = os.environ["HAL_SHM_DIR"]
    start = (
        f"os.environ['HAL_SHM_DIR'] = {folder!r}; server = hal.Server(Service(), 'service').start()"
    )
    server_process.call("execute", start)
    yield server_process
    server_process.call("execute", "server.close()")


def fails_cleanly_until_it_works(program, ration):
    """Return the errors that it gave with too small a ration."""
    program()
    gc.collect()
    before, errors = holdings(), []
    for count in itertools.count():
        try:
            with ration(count):
                program()
            break
        except hal.HalError as error:
            errors.append(str(error))
        wait_for_holdings(before)
    return errors


@pytest.mark.usefixtures("service")
@pytest.mark.parametrize("name", ["bundles", "server", "client", "worker", "isolated"])
def test_each_want_of_a_descriptor_is_an_error_that_says_so(name):
    errors = fails_cleanly_until_it_works(PROGRAMS[name], spare_descriptors)
    assert 0 < len(errors) < 20
    assert [message for message in errors if "ulimit -n" not in message] == []


@pytest.mark.usefixtures("service")
@pytest.mark.parametrize("name", ["server", "client", "worker", "device"])
def test_each_want_of_a_thread_is_an_error_that_says_so(name):
    start = threading.Thread.start

    @contextlib.contextmanager
    def spare_threads(count):
        left = iter(range(count))

        def start_or_refuse(thread):
            if next(left, None) is None:
                raise RuntimeError("can't start new thread")
            start(thread)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_or_refuse)
            yield

    errors = fails_cleanly_until_it_works(PROGRAMS[name], spare_threads)
    assert errors
    assert [message for message in errors if "thread" not in message] == []


def test_a_stopped_server_times_calls_out_lets_clients_leave_and_then_goes_on(service):
    with hal.connect("service", call_timeout=3) as client:
        os.kill(service.pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, service.pid, os.WSTOPPED | os.WNOWAIT)
            futures = [client.submit("echo", np.full(programs.LEASED, n)) for n in range(40)]
            hal.connect("service").close()
            with pytest.raises(hal.CallTimeoutError):
                client.call("pid")
            assert {type(future.exception()) for future in futures} == {hal.CallTimeoutError}
        finally:
            os.kill(service.pid, signal.SIGCONT)
        wait_until(lambda: client.submit("pid").exception() is None)
        programs.use_client(client)


@contextlib.contextmanager
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            yield pool
    finally:
        sys.setswitchinterval(interval)


def test_16_threads_share_one_device(device):
    kernels, counter = Kernels(device), device.zeros(4, "u4")
    step = kernels["step"]

    def work(number):
        stream = device.stream()
        for _ in range(3):
            programs.use_device(device, kernels)
            stream.launch(step, 4, writes=counter, scalars=[1])
            programs.use_device_in_background(device)
            assert device.put(np.full(9, number)).numpy().tolist() == [number] * 9

    with restless_threads() as pool:
        list(pool.map(work, range(16)))
    assert counter.numpy().tolist() == [(3**48 - 1) // 2 % 2**32] * 4


@pytest.mark.usefixtures("service")
@pytest.mark.parametrize("client", [lambda: hal.spawn(Service), lambda: hal.connect("service")])
def test_16_threads_share_one_client_and_one_tensor(client):
    with client() as client, hal.open("shm") as device:
        counter, kept = device.zeros(1 << 16, "i8"), []

        def work(number):
            for size in (1, programs.LEASED, 300) * 3:
                future = client.submit("full", size, number)
                kept.append((number, client.call("echo", np.full(size, number))))
                client.call("evaluate", "x.write(x.numpy() + 1)", counter)
                assert client.call("tallies", number)["tallies"][0].call("add", 1) == number + 1
                kept.append((number, future.result()))

        with restless_threads() as pool:
            list(pool.map(work, range(16)))
        assert all(set(array) == {number} for number, array in kept)
        assert set(counter.numpy()) == {16 * 9}


def test_a_fork_with_everything_open_gets_an_answer_or_an_error_and_harms_nothing(spawn, tmp_path):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        bundle, writer = enter(hal.publish("held", np.arange(4))), hal.BundleWriter("draft")
        server, worker = enter(hal.Server(Service(), "service").start()), spawn()
        client, attached = enter(hal.connect("service")), hal.attach("held")
        device, isolated = enter(hal.open("shm")), enter(hal.open("shm", isolated=True))
        near, far, lent = (
            device.put(np.arange(4)),
            isolated.put(np.arange(4)),
            device.zeros(4, "u1"),
        )
        handle, leased = client.call("tallies", 5)["tallies"][0], client.call("full", 1 << 15, 3)
        future = worker.submit("block", str(tmp_path), lent)

        def child():
            assert (attached[3], near.numpy()[3], leased[-1], client.proxy(1)) == (3, 3, 3, 2)
            for use in (
                far.numpy,
                worker.proxy.pid,
                future.result,
                writer.flush,
                handle.proxy.twin,
            ):
                with pytest.raises(hal.ClosedError, match=r"fork|only in the process"):
                    use()
            leased[:] = 0
            programs.use_device(device, Kernels(device))
            for each in (bundle, writer, server, worker, client, device, isolated):
                each.close()
            gc.collect()

        with forked(child):
            pass
        (tmp_path / "go").touch()
        assert (future.result().numpy()[0], leased[-1], handle.call("add", 1)) == (0, 3, 6)
        assert (hal.attach("held")[3], far.numpy()[3], writer.flush().name) == (3, 3, "draft")
        programs.use_client(enter(hal.connect("service")))


def test_the_interpreter_exits_quietly_with_work_in_flight(backend, shm_folder):
    code = f"""
        import threading
        from hal.testing.kernels import Kernels
        from support import programs
        from support.service import Service

        device, worker = hal.open({backend!r}), hal.spawn(Service)
        server = hal.Server(Service(), "service", threads=2).start()
        client, kernels = hal.connect("service"), Kernels(device)
        hal.publish("held", np.zeros(4))
        held, writer = hal.attach("held"), hal.BundleWriter("draft")
        stream, tensor = device.stream(), device.zeros(1 << 16, "u4")
        for _ in range(20):
            stream.launch(kernels["step"], 1 << 16, writes=tensor, scalars=[1])
        stream.callback(lambda: time.sleep(0.05))
        device.get_async(tensor, stream=stream).add_done_callback(lambda f: print(f.result()[0]))
        print(worker.pid, device.pid, flush=True)
        futures = [each.submit("sleep", 0.2) for each in (worker, client)]
        futures += [each.submit("echo", [held, np.zeros(1 << 16)]) for each in (worker, client)]
    """
    *pids, result = map(int, run_python(code).split())
    assert result == (3**20 - 1) // 2
    assert not any(map(is_running, pids))
    assert os.listdir(shm_folder) == []

"""The timeline: what is in it, which processes it covers, and what its file survives."""

import errno
import itertools
import json
import os
import signal
import threading
import time

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.ipc.client import upkeep
from hal.plugin import Backend, hookimpl
from hal.plugin.discovery import host_hooks
from support.processes import background_python, forked, open_descriptors, run_python, wait_until
from support.timelines import Timeline


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where a trace goes. Nothing may be left beside it."""
    monkeypatch.delenv("HAL_TRACE", raising=False)
    (folder := tmp_path / "traces").mkdir()
    yield folder / "out.json"
    assert set(os.listdir(folder)) <= {"out.json"}


def mark(name):
    """Leave a slice called "attach NAME"."""
    with pytest.raises(hal.NotFoundError):
        hal.attach(name)


def increment(array):
    array += 1


def is_direct(hooks):
    bound = [getattr(getattr(hooks, name), "__self__", None) for name in hooks.present]
    return all(isinstance(each, Backend) for each in bound)


# Devices and bundles


def test_commands_are_on_their_streams_with_their_sizes(lazy, path):
    device, _ = lazy
    kernel, first, second = device.kernel(python=increment), device.stream(), device.stream()
    with hal.trace(path):
        a, b = device.empty(1000, "u4"), device.empty(1000, "u4")
        a.fill(7, stream=first)
        first.launch(kernel, 1000, writes=a)
        b.copy_from(a, stream=second)
        second.synchronize()
    assert b.numpy()[0] == 8
    timeline = Timeline(path)
    assert timeline.on("lazy:0 stream 1") == ["fill", "barrier", "launch increment"]
    assert timeline.on("lazy:0 stream 2") == ["wait for lazy:0 stream 1", "copy"]
    assert timeline.on("MainThread") == ["alloc", "wait for lazy:0 stream 2"]
    assert timeline.named("alloc")[0].args["device"] == "lazy:0"
    assert [timeline.named(name)[0].args["bytes"] for name in ("fill", "copy")] == [4000, 4000]
    assert timeline.named("launch increment")[0].args == {"size": [1000, 1, 1]}
    flights = {each.track: each.args["commands"] for each in timeline.named("in flight")}
    assert flights == {"lazy:0 stream 1, in flight": 3, "lazy:0 stream 2, in flight": 2}


def test_captured_commands_show_only_as_replays(path):
    with hal.open("shm") as device, hal.trace(path):
        tensor, stream = device.empty(4, "f4"), device.stream()
        with stream.capture() as capture:
            tensor.fill(1)
        capture.replay()
        capture.replay()
    timeline = Timeline(path)
    assert [len(timeline.named(name)) for name in ("capture", "fill")] == [1, 0]
    assert timeline.on("shm:0 stream 1").count("replay") == 2


@pytest.mark.timing
def test_commands_show_when_they_ran_on_the_device(device, kernels, path):
    stream, tensor, step = device.stream(), device.empty(1 << 16, "u4"), kernels["step"]
    with hal.trace(path):
        for _ in range(3):
            tensor.fill(1, stream=stream)
            stream.launch(step, 1 << 16, writes=tensor, scalars=[1])
            stream.synchronize()
        ended = time.monotonic_ns() / 1000
    timeline = Timeline(path)
    ran = [each for each in timeline if each.track.endswith(", on the device")]
    track = ran[0].pid, ran[0].track.removesuffix(", on the device")
    queued = [e for e in timeline if (e.pid, e.track) == track and e.name != "barrier"]
    assert [each.name.split()[0] for each in ran] == ["fill", "launch"] * 3
    assert [(each.name, each.args) for each in ran] == [(each.name, each.args) for each in queued]
    assert all(one.stop <= other.start + 0.01 for one, other in itertools.pairwise(ran))
    assert all(each.stop > each.start for each in ran[1::2])
    assert ran[-1].stop <= ended + 100


def test_a_slice_on_the_device_is_as_long_as_its_kernel_and_follows_the_one_before(path):
    with hal.open("shm") as device, hal.trace(path):
        stream, tensor = device.stream(), device.empty(1, "f4")
        for _ in range(2):
            stream.launch(device.kernel(python=lambda _: time.sleep(0.05)), 1, writes=tensor)
        stream.synchronize()
    timeline = Timeline(path)
    first, second = (each for each in timeline if each.track == "shm:0 stream 1, on the device")
    (flight,) = timeline.named("in flight")
    assert min(first.stop - first.start, second.stop - second.start) >= 50_000
    assert first.start < first.stop <= second.start + 0.01
    assert second.stop <= flight.stop + 0.01


def test_a_wait_of_many_tries_is_one_slice_and_a_poll_is_none(path):
    gate, tries = threading.Event(), []

    class Release:
        @hookimpl(wrapper=True)
        def hal_sync(self):
            tries.append(None)
            if len(tries) == 4:
                gate.set()
            return (yield)

    with hal.open("shm") as device, hal.trace(path):
        stream = device.stream()
        stream.launch(device.kernel(python=lambda _: gate.wait()), 1, writes=device.empty(1, "f4"))
        with pytest.raises(TimeoutError):
            stream.synchronize(timeout=0)
        with hal.plugin.wrap(Release()):
            stream.synchronize()
    timeline = Timeline(path)
    (wait,), (flight,) = timeline.named("wait for shm:0 stream 1"), timeline.named("in flight")
    assert len(tries) >= 4
    assert flight.start < wait.start < wait.stop <= flight.stop


def test_a_wait_says_how_it_ended(lazy, path):
    device, backend = lazy
    with hal.trace(path):
        stream = device.stream()
        stream.launch(device.kernel(python=lambda _: 1 / 0), 1, writes=device.empty(1, "f4"))
        backend.stalled = True
        with pytest.raises(TimeoutError):
            stream.synchronize(timeout=0.3)
        backend.stalled = False
        with pytest.raises(hal.KernelError):
            stream.synchronize()
    waits = Timeline(path).named("wait for lazy:0 stream 1")
    assert [each.args["outcome"] for each in waits] == ["timed out", "KernelError"]


def test_bundles_are_shown_by_name(path):
    with hal.trace(path), hal.publish("weights", np.ones(1 << 17)):
        hal.attach("weights")
        with pytest.raises(hal.AlreadyExistsError):
            hal.publish("weights", 1)
        with pytest.raises(hal.NotFoundError):
            hal.attach('a "late" one\\', timeout=0.03)
    timeline = Timeline(path)
    outcomes = [each.args.get("outcome") for each in timeline.named("publish weights")]
    assert outcomes == [None, "AlreadyExistsError"]
    assert sum(each.args["bytes"] for each in timeline.named("write")) > 1 << 20
    assert [each.args for each in timeline.named("attach weights")] == [{}]
    assert [each.args for each in timeline.named('attach a "late" one\\')] == [
        {"outcome": "given up"}
    ]


def test_nothing_is_loaded_before_a_trace_or_left_after_one(path, spawn):
    code = "print([name for name in sys.modules if name.startswith('hal.tracing.')])"
    assert run_python(code) == "['hal.tracing.switch']\n"
    worker = spawn()
    worker.call("execute", "from test_trace import host_hooks, is_direct")
    with hal.open("shm") as device:
        before = open_descriptors()
        with hal.trace(path):
            assert not is_direct(inner_of(device).hooks)
            assert not worker.call("evaluate", "is_direct(host_hooks())")
        assert is_direct(inner_of(device).hooks)
        assert is_direct(host_hooks())
        assert worker.call("evaluate", "is_direct(host_hooks())")
        assert open_descriptors() <= before


# Calls and processes


def test_overlapping_calls_to_a_worker_that_was_running_are_joined_by_arrows(path, spawn, tmp_path):
    worker = spawn()
    with hal.trace(path):
        futures = [worker.submit("block", str(tmp_path)), *(worker.submit("pid") for _ in "ab")]
        (tmp_path / "go").touch()
        assert futures[-1].result() == worker.pid
        with pytest.raises(ZeroDivisionError):
            worker.call("evaluate", "1 / 0")
    timeline = Timeline(path)
    requests = [each for each in timeline if each.ends == (False, True)]
    made = [each for each in timeline if "thread" in each.args and "calls made" in each.track]
    assert [each.name for each in made] == ["block", "pid", "pid", "evaluate"]
    assert [each.track[-1] for each in made] == list("1231")
    for call, request in zip(made, requests, strict=True):
        _, served, reply = (each for each in timeline if each.arrow == request.arrow)
        assert (request.name, request.track) == ("request", call.track)
        assert (served.name, served.pid, served.ends) == (call.name, worker.pid, (True, True))
        assert (served.process, reply.name) == ("worker support.service.Service", "reply")
        assert call.start < request.stop < served.start < served.stop < reply.start < call.stop
    assert [each.args["outcome"] for each in timeline.named("evaluate")] == ["raised"] * 2


def test_a_crashed_worker_keeps_its_events_and_the_next_one_joins(path, spawn):
    with hal.trace(path):
        worker = spawn(restart=True)
        first = worker.pid
        with pytest.raises(hal.WorkerDiedError):
            worker.call("execute", "hal.open('shm').zeros(9, 'f4'); ctypes.string_at(0)")
        second = worker.call("pid")
    timeline = Timeline(path)
    made, served = timeline.named("execute")
    assert (made.args["outcome"], served.pid, served.stop) == ("no reply", first, None)
    assert timeline.named("fill", first)
    assert [each.pid for each in timeline.named("__init__")[1::2]] == [first, second]


def test_a_call_that_is_lost_to_ctrl_c_gives_its_track_up(path, spawn):
    class Interrupt:
        @hookimpl
        def hal_send(self, data):
            if data.endswith(b"forget"):
                raise KeyboardInterrupt

    worker = spawn()
    with hal.trace(path):
        with hal.plugin.wrap(Interrupt()), pytest.raises(KeyboardInterrupt):
            worker.call("forget")
        wait_until(lambda: upkeep.survey(worker._dispatcher.drivers[0]) == (False, False))
        worker.call("pid")
    timeline = Timeline(path)
    assert timeline.on("calls made 1") == ["forget", "request", "pid", "request", "reply"]
    assert timeline.named("forget")[0].args["outcome"] == "no reply"


def test_an_isolated_device_shows_on_both_sides(path):
    with hal.open("shm", isolated=True) as device:
        kernel, tensor = device.kernel(python=np.negative), device.zeros(3, "f4")
        with hal.trace(path):
            (stream := device.stream()).launch(kernel, 3, reads=tensor, writes=tensor)
            stream.synchronize()
    launches = Timeline(path).named("launch negative")
    here, there = (each for each in launches if "on the device" not in each.track)
    assert (here.pid, there.pid) == (os.getpid(), inner_of(device).hooks.owner.pid)
    assert here.track.startswith("shm:0 stream")
    assert there.track.startswith("shm:0 stream")


def test_a_server_joins_one_trace_after_another(path):
    code = "from support.service import Service; hal.serve(Service(), 'ranker', threads=2)"
    with background_python(code) as server, hal.connect("ranker", timeout=60) as client:
        for method in ("pid", "forget"):
            with hal.trace(path):
                client.call(method)
            calls = [(each.name, each.pid) for each in Timeline(path) if each.ends[1]]
            assert calls == [("request", os.getpid()), (method, server.pid)]


def test_a_worker_that_is_busy_as_the_trace_ends_cannot_spoil_it(path, spawn):
    worker = spawn()
    busy = "[hal.shared_array(1, 'u1').size for _ in iter(int, 1)]"
    with hal.trace(path):
        worker.submit("evaluate", busy)
        wait_until(lambda: path.read_text().count('"alloc"') > 100)
    assert [each.stop for each in Timeline(path).named("evaluate")] == [None, None]


def test_an_append_that_was_under_way_misses_the_finished_file(path):
    with hal.trace(path):
        late = path.open("ab", buffering=0)
    with late:
        late.write(b'\n{"ph":"B"},')
    assert Timeline(path) == []


def test_threads_have_tracks_of_their_own(path):
    def work():
        for _ in range(50):
            mark("nothing")

    threads = [threading.Thread(target=work, name=f"loader {n}") for n in range(3)]
    with hal.trace(path):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [len(Timeline(path).on(thread.name)) for thread in threads] == [50] * 3


def test_a_forked_child_adds_to_the_trace_and_cannot_end_it(path):
    def leave_the_block():
        mark("child")
        block.__exit__(None, None, None)

    with (block := hal.trace(path)):
        with forked(leave_the_block):
            pass
        mark("parent")
    child, parent = Timeline(path)
    assert (child.name, parent.name) == ("attach child", "attach parent")
    assert child.pid != parent.pid == os.getpid()


def test_traces_nest_but_not_in_one_file(path, tmp_path, spawn):
    worker = spawn()
    with hal.trace(path):
        with hal.trace(tmp_path / "inner.json"):
            worker.call("pid")
        with pytest.raises(hal.AlreadyExistsError, match="Another trace"), hal.trace(path):
            pass
        worker.call("forget")
    assert Timeline(tmp_path / "inner.json").on("calls served 1") == ["pid"]
    assert Timeline(path).on("calls served 1") == ["pid", "forget"]


# The file


def test_the_file_is_whole_after_an_exception_and_keeps_its_mode_and_link(path, tmp_path):
    path.write_text("old" * 1000)
    path.chmod(0o600)
    (link := tmp_path / "link.json").symlink_to(path)
    with pytest.raises(hal.NotFoundError), hal.trace(link):
        hal.attach("nothing")
    assert [each.name for each in Timeline(path)] == ["attach nothing"]
    assert (path.stat().st_mode & 0o777, link.is_symlink()) == (0o600, True)


def test_a_killed_program_leaves_an_open_array_that_shows_where_it_hung(path):
    code = f"with hal.trace({str(path)!r}): hal.attach('never', timeout=None)"
    with background_python(code) as process:
        wait_until(lambda: path.exists() and "never" in path.read_text())
        process.send_signal(signal.SIGKILL)
        process.wait()
    (wait,) = Timeline(path, is_finished=False)
    assert (wait.name, wait.stop) == ("attach never", None)


@pytest.mark.parametrize("bad", ["missing/out.json", ".", "pipe", ""])
def test_a_bad_path_is_an_error_before_the_block_runs(bad, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match=f"cannot be written to '{bad}': .*Name"), hal.trace(bad):
        pytest.fail("It ran.")


def test_a_number_is_not_a_path():
    with pytest.raises(TypeError, match=r"'out.json', not 1"), hal.trace(1):
        pass


@pytest.mark.parametrize("room", [0, 2000])
def test_a_full_disk_costs_only_the_rest_of_the_trace(path, room):
    printed = run_python(f"""
        import logging, resource
        logging.basicConfig(stream=sys.stdout)
        device = hal.open("shm")
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, -1))
        with hal.trace({str(path)!r}):
            print(sum(device.zeros(1, "f4").numpy()[0] + 1 for _ in range(100)))
    """)
    warning, result = printed.splitlines()
    assert (warning[:11], result) == ("WARNING:hal", "100.0")
    assert not room or 0 < len(Timeline(path).named("fill")) < 100


def test_with_no_room_for_a_copy_the_file_is_mended_where_it_lies(path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with hal.trace(path):
        with path.open("a") as file:
            file.write('\n{"ph":"B","name":"cut sho')
        for _ in range(200):
            mark("nothing")
        monkeypatch.setattr(os, "link", full)
    assert len(Timeline(path)) == 200


def test_the_setting_traces_a_program_and_its_descendants_into_one_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("HAL_TRACE", "out.json")
    run_python("""
        import subprocess
        from support.service import Service
        hal.publish("parent", 1)
        hal.spawn(Service).call("pid")
        os.chdir("..")
        subprocess.run([sys.executable, "-c", "import hal; hal.attach('parent')"], check=True)
    """)
    timeline = Timeline(path)
    slices = [*timeline.named("pid"), *timeline.named("attach parent")]
    assert len({each.pid for each in slices}) == len(slices) == 3
    assert timeline.named("publish parent")


def test_a_child_that_starts_after_the_program_has_ended_leaves_the_file_alone(path, monkeypatch):
    monkeypatch.setenv("HAL_TRACE", str(path))
    code = "import json; hal.publish('first', 1); print(json.dumps(dict(os.environ)))"
    for name, value in json.loads(run_python(code)).items():
        monkeypatch.setenv(name, value)
    run_python("hal.publish('second', 1)")
    assert Timeline(path).on("publishing 1") == ["publish first"]


def test_a_program_that_is_set_to_a_file_in_use_joins_its_trace(path, monkeypatch):
    with hal.trace(path):
        mark("first")
        monkeypatch.setenv("HAL_TRACE", str(path))
        run_python("hal.publish('second', 1)")
    assert {"attach first", "publish second"} < {each.name for each in Timeline(path)}


def test_a_bad_setting_is_an_error_at_import(tmp_path, monkeypatch):
    monkeypatch.setenv("HAL_TRACE", str(tmp_path / "missing/out.json"))
    with pytest.raises(AssertionError, match=r"ConfigError: HAL_TRACE is wrong.*No such file"):
        run_python("")


def test_the_setting_is_not_taken_for_a_switch(tmp_path, monkeypatch):
    (folder := tmp_path / "empty").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HAL_TRACE", "0")
    run_python("")
    monkeypatch.setenv("HAL_TRACE", "1")
    with pytest.raises(AssertionError, match="HAL_TRACE names a file"):
        run_python("")
    assert list(folder.iterdir()) == []

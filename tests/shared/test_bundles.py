"""Publishing, attaching, and how long a bundle lives."""

import contextlib
import gc
import os
import select
import signal
import stat
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from plughal_shm.system import pidfd  # some builds of Python lack os.pidfd_open
from support.processes import background_python, forked, open_descriptors, run_python
from support.trees import Layer, Point

pytestmark = [pytest.mark.quick, pytest.mark.core]
DATA = np.arange(100_000)


def names():
    return [info.name for info in hal.bundles()]


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def test_another_process_sees_the_arrays():
    hal.publish("model", {"w": DATA, "step": 3})
    printed = run_python("tree = hal.attach('model'); print(tree['w'].sum(), tree['step'])")
    assert printed.split() == [str(DATA.sum()), "3"]


def test_arrays_are_aligned_read_only_views():
    hal.publish("model", [np.ones(size, np.uint8) for size in (1, 3, 3, 3, 65, 7)])
    for array in hal.attach("model"):
        assert array.ctypes.data % 64 == 0
        assert not array.flags.owndata
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


def test_dlpack_of_an_attached_array_stays_read_only():
    hal.publish("model", DATA)
    exported = np.from_dlpack(hal.attach("model"))
    assert_array_equal(exported, DATA)
    assert not exported.flags.writeable


def test_a_bundle_does_not_follow_its_source():
    source = DATA.copy()
    hal.publish("model", source)
    source[:] = 0
    assert_array_equal(hal.attach("model"), DATA)


def test_tied_arrays_are_stored_once():
    assert hal.publish("model", {"embed": DATA, "head": DATA[:]}).nbytes < DATA.nbytes + 1024


def test_publishing_holds_no_second_copy_even_of_a_strided_array():
    array = np.ones((4000, 2000))
    tracemalloc.start()
    try:
        hal.publish("model", [array, array.T, array[::2]])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 10


def test_a_write_that_stops_short_is_continued(monkeypatch):
    def short_write(descriptor, pieces, offset):
        return os.pwrite(descriptor, b"".join(piece.tobytes() for piece in pieces)[:37], offset)

    monkeypatch.setattr(os, "pwritev", short_write)
    tree = [DATA[:50].reshape(5, 10), np.arange(9).astype("M8[s]"), np.array(1.5), DATA[:0]]
    hal.publish("model", tree)
    for pair in zip(hal.attach("model"), tree):
        assert_array_equal(*pair, strict=True)


def test_tensors_may_be_published(device):
    hal.publish("model", device.put({"w": DATA, "small": DATA[:3], "tied": DATA}))
    tree = hal.attach("model")
    assert_array_equal(tree["w"], DATA)
    assert tree["small"].tolist() == [0, 1, 2]
    assert tree["tied"] is tree["w"]


def test_a_slice_outlives_everything_else(shm_folder):
    bundle = hal.publish("model", {"w": DATA})
    kept = hal.attach("model")["w"][10:20]
    hal.publish("model", {"w": -DATA}, replace=True).close()
    bundle.close()
    hal.unlink("model", missing_ok=True)
    hal.gc()
    gc.collect()
    assert_array_equal(kept, DATA[10:20])
    del kept
    assert not is_mapped(shm_folder)


def test_dropping_the_handle_does_not_close_the_bundle():
    hal.publish("model", DATA)
    gc.collect()
    assert run_python("print(hal.gc(), len(hal.attach('model')))") == f"0 {len(DATA)}\n"


def test_closing_with_no_reader_removes_the_bundle(shm_folder):
    bundle = hal.publish("model", DATA)
    assert hal.bundles() == [hal.BundleInfo("model", bundle.nbytes)]
    bundle.close()
    bundle.close()
    assert os.listdir(shm_folder) == []
    assert not is_mapped(shm_folder)
    with pytest.raises(hal.NotFoundError, match="'model'"):
        hal.attach("model")


def test_the_last_reader_removes_a_closed_bundle(shm_folder):
    with hal.publish("model", DATA):
        first = hal.attach("model")
    second = hal.attach("model")
    del first
    assert names() == ["model"]
    del second
    assert os.listdir(shm_folder) == []


def test_a_last_reader_that_just_exits_removes_the_bundle(shm_folder):
    code = "kept = hal.attach('model'); print(flush=True); input()"
    with hal.publish("model", DATA) as bundle, background_python(code) as reader:
        reader.stdout.readline()
        bundle.close()
        assert names() == ["model"]
        reader.communicate("\n")
    assert os.listdir(shm_folder) == []


def test_arrays_may_be_read_by_the_very_last_exit_handler():
    code = """
        import atexit
        atexit.register(lambda: print(kept.sum()))
        hal.publish("model", np.arange(10))
        kept = hal.attach("model")
    """
    assert run_python(code) == "45\n"


def test_a_publishers_exit_removes_the_bundle(shm_folder):
    run_python("hal.publish('model', np.ones(3))")
    assert os.listdir(shm_folder) == []


def test_the_exit_of_a_reader_or_a_forked_child_leaves_the_bundle():
    code = """
        bundle = hal.publish("model", np.arange(10))
        for closes in (False, True):
            if os.fork() == 0:
                hal.attach("model")
                if closes:
                    bundle.close()
                sys.exit()
            os.wait()
        print(hal.attach("model").sum())
    """
    assert run_python(code) == "45\n"


def test_a_forked_child_keeps_inherited_arrays_but_not_the_name():
    bundle = hal.publish("model", DATA)
    arrays = [hal.attach("model")]
    with forked(lambda: assert_array_equal(arrays[0], DATA)):
        arrays.clear()
        bundle.close()
        assert names() == ["model"]
        hal.publish("model", 0)


def test_a_persistent_bundle_outlives_its_publisher_until_unlinked(shm_folder):
    run_python("hal.publish('model', np.arange(10), persist=True).close()")
    assert hal.gc() == 0
    assert hal.attach("model").sum() == 45
    with pytest.raises(hal.AlreadyExistsError, match="persists"):
        hal.publish("model", DATA)
    hal.unlink("model")
    assert os.listdir(shm_folder) == []


def test_a_held_name_is_taken():
    hal.publish("model", DATA)
    with pytest.raises(hal.AlreadyExistsError, match="replace=True"):
        hal.publish("model", -DATA)
    assert_array_equal(hal.attach("model"), DATA)


def test_a_name_with_only_readers_is_free():
    with hal.publish("model", DATA):
        old = hal.attach("model")
    hal.publish("model", -DATA)
    assert_array_equal(old, DATA)
    del old
    assert_array_equal(hal.attach("model"), -DATA)


def test_closing_a_replaced_bundle_leaves_its_successor():
    old = hal.publish("model", DATA)
    hal.publish("model", -DATA, replace=True)
    old.close()
    assert_array_equal(hal.attach("model"), -DATA)


def test_replacing_and_unlinking_free_memory_without_a_close(shm_folder):
    gc.collect()
    before = open_descriptors()
    for _ in range(20):
        hal.publish("model", DATA, replace=True)
    assert (len(os.listdir(shm_folder)), open_descriptors()) == (2, before + 3)  # one is a spare
    hal.unlink("model")
    assert not is_mapped(shm_folder)
    assert (os.listdir(shm_folder), open_descriptors()) == ([], before)


def test_gc_lets_go_of_a_bundle_that_another_process_unlinked(shm_folder):
    hal.publish("model", DATA)
    run_python("hal.unlink('model')")
    assert hal.gc() > DATA.nbytes
    assert not is_mapped(shm_folder)


def test_a_producer_does_not_hoard_what_its_consumer_has_unlinked(shm_folder):
    hal.publish("kept", 0)
    with background_python("while True: hal.unlink(input()); print(flush=True)") as consumer:
        for name in map(str, range(40)):
            hal.publish(name, DATA)
            print(name, file=consumer.stdin, flush=True)
            consumer.stdout.readline()
    assert Path("/proc/self/maps").read_text().count(str(shm_folder)) == 2


def test_a_child_forked_while_a_thread_lists_bundles_holds_none_of_them(shm_folder):
    def keep_listing():
        while not stop.is_set():
            hal.bundles()

    def check_descriptors():
        links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        assert not [link for link in links if str(shm_folder) in link]

    hal.publish("model", DATA)
    stop, thread = threading.Event(), threading.Thread(target=keep_listing)
    thread.start()
    try:
        for _ in range(20):
            with forked(check_descriptors):
                pass
    finally:
        stop.set()
        thread.join()


def test_unlinking_a_missing_name_is_an_error_unless_allowed():
    hal.publish("weights", DATA)
    with pytest.raises(hal.NotFoundError, match="Did you mean 'weights'"):
        hal.unlink("wieghts")
    hal.unlink("wieghts", missing_ok=True)


def test_attach_waits_for_a_publisher():
    timer = threading.Timer(0.1, hal.publish, ("late", DATA))
    timer.start()
    assert_array_equal(hal.attach("late", timeout=60), DATA)
    timer.join()
    with pytest.raises(hal.NotFoundError, match=r"after 0\.05 s"):
        hal.attach("never", timeout=0.05)


@pytest.mark.parametrize("collector", ["hal.gc()", "hal.publish('other', 0).close()"])
def test_what_a_killed_publisher_left_is_not_found_and_then_collected(shm_folder, collector):
    with background_python("hal.publish('model', np.ones(9)); print(flush=True); input()") as owner:
        owner.stdout.readline()
        assert names() == ["model"]
    assert names() == []
    with pytest.raises(hal.NotFoundError):
        hal.attach("model")
    assert os.listdir(shm_folder) != []
    run_python(collector)
    assert os.listdir(shm_folder) == []


def test_a_name_can_be_published_again_after_its_whole_process_group_is_killed(shm_folder):
    code = """
        from support.service import Service
        hal.publish("model", np.ones(1 << 20))
        worker = hal.spawn(Service)
        worker.call("execute", "weights = hal.attach('model')")
        print(worker.pid, flush=True)
        input()
    """
    with background_python(code) as owner:
        worker = pidfd(int(owner.stdout.readline()))
        os.killpg(owner.pid, signal.SIGKILL)
    select.select([worker], [], [])
    bundle = hal.publish("model", DATA[:10])
    assert [file.stat().st_size for file in shm_folder.iterdir()] == [bundle.nbytes]


@pytest.mark.parametrize("step", ["pwritev", "fchmod", "link", "rename"])
def test_a_publisher_killed_part_way_leaves_the_old_bundle_and_no_litter(shm_folder, step):
    hal.publish("model", DATA)
    code = f"""
        os.{step} = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
        hal.publish("model", np.zeros(9), replace=True, persist=True)
    """
    with background_python(code) as publisher:
        assert publisher.wait() == -signal.SIGKILL
    assert_array_equal(hal.attach("model"), DATA)
    hal.gc()
    assert os.listdir(shm_folder) == ["model.bundle"]


def test_a_publisher_killed_just_after_naming_leaves_a_whole_bundle(shm_folder):
    hal.publish("model", DATA)
    code = """
        rename = os.rename
        os.rename = lambda *a, **k: (rename(*a, **k), os.kill(os.getpid(), signal.SIGKILL))
        hal.publish("model", np.arange(9), replace=True, persist=True)
    """
    with background_python(code) as publisher:
        assert publisher.wait() == -signal.SIGKILL
    assert_array_equal(hal.attach("model"), np.arange(9))
    assert os.listdir(shm_folder) == ["model.bundle"]


def test_readers_see_whole_bundles_while_others_replace_and_collect():
    hal.publish("model", np.zeros(20_000), persist=True)
    code = """
        print(flush=True)
        for number in range(400):
            hal.publish("model", np.full(20_000, number), replace=True, persist=True)
            hal.gc()
    """
    with background_python(code) as first, background_python(code) as second:
        while first.poll() is None or second.poll() is None:
            array = hal.attach("model")
            assert (array == array[0]).all()
        assert (first.returncode, second.returncode) == (0, 0)
    assert hal.attach("model")[0] == 399


@pytest.mark.parametrize("stale", [False, True])
def test_exactly_one_of_several_racing_publishers_wins(stale):
    code = """
        while True:
            try:
                hal.publish(input(), os.getpid())
                print(os.getpid(), flush=True)
            except hal.AlreadyExistsError:
                print(flush=True)
    """
    with contextlib.ExitStack() as stack:
        rivals = [stack.enter_context(background_python(code)) for _ in range(3)]
        for name in map(str, range(100)):
            if stale:
                with hal.publish(name, DATA):
                    _reader = hal.attach(name)
            for rival in rivals:
                print(name, file=rival.stdin, flush=True)
            winners = "".join(rival.stdout.readline() for rival in rivals).split()
            assert winners == [str(hal.attach(name))]


def test_bundles_and_arrays_take_no_descriptors():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        hal.publish("many", [np.full(3, i) for i in range(5000)])
        kept = hal.attach("many")
        for i in range(500):
            hal.publish(str(i), np.array(i))
        again = [hal.attach(str(i % 500)) for i in range(5000)]
        print(sum(array[0] for array in kept), sum(again), len(hal.bundles()))
    """
    assert run_python(code).split() == [str(sum(range(5000))), str(10 * sum(range(500))), "501"]


def test_a_refused_publish_leaves_nothing(shm_folder):
    class Failing:
        @hal.plugin.hookimpl
        def hal_commit(self):
            raise KeyboardInterrupt

    hal.bundles()
    before = open_descriptors()
    with hal.plugin.wrap(Failing()), pytest.raises(KeyboardInterrupt):
        hal.publish("model", DATA)
    assert (open_descriptors(), os.listdir(shm_folder)) == (before, [])


def test_classes_are_imported_only_when_allowed():
    hal.publish("model", Point(Layer(1), 2))
    code = """
        tree = hal.attach("model")
        print(tree, "support.trees" in sys.modules)
        print(hal.attach("model", allow_pickle=True))
        print(hal.attach("model"))
    """
    assert run_python(code).splitlines() == [
        "Point(x={'weight': 1, 'name': 'layer'}, y=2) False",
        "Point(x=Layer(weight=1, name='layer'), y=2)",
        "Point(x=Layer(weight=1, name='layer'), y=2)",
    ]


def test_a_class_whose_fields_have_changed_is_not_used():
    code = """
        from dataclasses import make_dataclass
        Layer = make_dataclass("Layer", ["other"])
        Layer.__module__ = "support.trees"
        hal.publish("model", Layer(1), persist=True)
    """
    run_python(code)
    assert hal.attach("model") == {"other": 1}


@pytest.mark.parametrize("name", ["org/model", "../x", "..", " a b ", "模型", "%2F", "x" * 200])
def test_names_are_text_and_not_paths(shm_folder, name):
    hal.publish("/", 0)
    hal.publish(name, DATA)
    assert set(names()) == {"/", name}
    assert_array_equal(hal.attach(name), DATA)
    assert os.listdir(shm_folder.parent) == [shm_folder.name]


@pytest.mark.parametrize("name", ["", "a\0b", "a\nb", "\ud800", "x" * 201, "/" * 200], ids=ascii)
def test_a_bad_name_is_refused(name):
    for function in (lambda name: hal.publish(name, 0), hal.attach, hal.unlink):
        with pytest.raises(ValueError, match="name"):
            function(name)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="must be a str"):
        hal.publish({"w": DATA}, "model")
    with pytest.raises(ValueError, match="'numpy' or 'torch'"):
        hal.attach("model", framework="jax")
    with pytest.raises(ValueError, match="timeout"):
        hal.attach("model", timeout=float("nan"))
    with pytest.raises(TypeError, match="timeout"):
        hal.attach("model", timeout="1")


def test_only_the_same_user_can_read_a_bundle(shm_folder):
    hal.publish("model", DATA)
    assert stat.S_IMODE(shm_folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((shm_folder / "model.bundle").stat().st_mode) == 0o600


def test_a_folder_that_others_can_reach_is_refused(shm_folder, tmp_path):
    shm_folder.mkdir()
    shm_folder.chmod(0o755)
    with pytest.raises(hal.ConfigError, match="mode is 755"):
        hal.publish("model", DATA)
    shm_folder.rmdir()
    shm_folder.symlink_to(tmp_path)
    with pytest.raises(hal.ConfigError, match="symbolic link"):
        hal.attach("model")


def test_another_users_folder_is_refused(shm_folder, monkeypatch):
    other = os.geteuid() + 1
    shm_folder.with_name(f"plughal-{other}").mkdir(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(hal.ConfigError, match="belongs to user"):
        hal.publish("model", DATA)

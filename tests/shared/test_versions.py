"""Watching a name, and reusing the pages of its old versions."""

import errno
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import hal
from hal.shared.reading import read_newest
from hal.testing.comparing import assert_same
from plughal_shm import folder as folder_module
from support.forging import store
from support.hosts import install_file_hosts
from support.processes import background_python, fork, forked, run_python, wait_until
from support.service import Service


def publish(step, size=5000, **options):
    return hal.publish("policy", {"w": np.full(size, step), "step": step}, replace=True, **options)


def inode(folder):
    return (folder / "policy.bundle").stat().st_ino


def test_latest_gives_the_same_tree_until_there_is_a_newer_one():
    watch = hal.watch("policy")
    with pytest.raises(hal.NotFoundError, match="no bundle 'policy'"):
        watch.latest()
    versions = [watch.version]
    for step in range(0, 9, 3):
        for skipped in range(3):
            publish(step + skipped)
        assert (tree := watch.latest())["step"] == tree["w"][-1] == step + 2
        assert watch.latest() is tree
        versions.append(watch.version)
    assert versions == sorted(set(versions))
    assert versions[0] == 0
    code = "(watch := hal.watch('policy')).latest(); print(watch.version)"
    assert int(run_python(code)) == watch.version


def test_next_gives_each_version_once_and_then_times_out():
    with hal.watch(publish(1), key="step") as watch:
        assert watch.next(timeout=0) == 1
        with pytest.raises(TimeoutError, match=r"no new version in 0\.02 s"):
            watch.next(timeout=0.02)
        publish(2)
        assert next(iter(watch)) == 2
    for use in (watch.latest, watch.next):
        with pytest.raises(hal.ClosedError):
            use()
    with pytest.raises(TimeoutError, match="has not been published"):
        hal.watch("other").next(0)


def test_a_watch_outlasts_the_name_and_its_publishers():
    watch = hal.watch("policy", key="step")
    with publish(1):
        assert watch.latest() == 1
    version = watch.version
    hal.unlink("policy")
    assert (watch.latest(), watch.version) == (1, version)
    os.waitpid(fork(lambda: publish(2)), 0)  # which leaves a bundle that is not live
    with pytest.raises(TimeoutError):
        watch.next(timeout=0.02)
    publish(3)
    assert (watch.next(), watch.version > version) == (3, True)


def test_a_version_that_cannot_be_read_raises_until_it_is_replaced():
    watch = hal.watch("policy", key="step")
    hal.publish("policy", {"other": 1})
    for use in (watch.latest, watch.next):
        with pytest.raises(hal.NotFoundError, match="no 'step'"):
            use()
    publish(1)
    assert watch.latest() == 1


FOLLOWER = """
    for tree in hal.watch("policy"):
        assert (tree["w"] == tree["step"]).all()
        print(tree["step"], flush=True)
"""


def wakings(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))


def test_a_reader_sleeps_through_other_names_and_is_woken_by_its_own():
    # With no slices, it would sleep for ever if it missed a version.
    prelude = "    import hal.shared.watching as w; w._SLICE_SECONDS = 1e6"
    with background_python(prelude + FOLLOWER) as reader:
        for step in range(50):
            if step % 10 == 9:
                hal.unlink("policy")
            publish(step, persist=step % 7 == 6)
            assert reader.stdout.readline() == f"{step}\n"
        before = wakings(reader.pid)
        for step in range(100):
            hal.publish("other", step, replace=True)
            time.sleep(0.002)
        assert wakings(reader.pid) - before < 5


def test_a_reader_polls_when_it_can_have_no_inotify(monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("plughal_shm.system.Inotify", refuse)
    monkeypatch.setattr("plughal_shm.watching._sleeper.inotify", None)
    (timer := threading.Timer(0.05, publish, [1])).start()
    assert hal.watch("policy", timeout=30).latest()["step"] == 1
    timer.join()


def test_a_store_with_no_hooks_for_it_is_polled(request, monkeypatch):
    install_file_hosts(request)
    monkeypatch.setenv("HAL_HOST_BACKEND", "files")
    run_python("""
        watch, device = hal.watch("policy", key="step"), hal.open("shm")
        for step in range(3):
            time.sleep(0.02)
            hal.publish("policy", {"step": step}, replace=True)
            assert watch.next(30) == watch.latest() == step
        hal.publish("policy", {"step": np.ones(3)}, replace=True, device=device)
        assert watch.next(30).sum() == 3
    """)


def test_threads_share_a_watch_and_closing_it_ends_their_sleep(monkeypatch):
    monkeypatch.setattr("hal.shared.watching._SLICE_SECONDS", 0.01)
    watch, got = hal.watch("policy"), []

    def follow():
        with pytest.raises(hal.ClosedError):
            got.extend(watch)
        got.append(None)

    for thread in (threads := [threading.Thread(target=follow) for _ in range(3)]):
        thread.start()
    wait_until(lambda: publish(1) and len(got) > len(set(map(id, got))))
    watch.close()
    for thread in threads:
        thread.join()
    assert got.count(None) == 3


def test_ctrl_c_ends_the_sleep(assert_ctrl_c_ends):
    watch = hal.watch("policy")
    assert_ctrl_c_ends(watch.next)
    publish(1)
    assert watch.next()["step"] == 1


@pytest.mark.parametrize("persist", [False, True])
def test_two_files_take_turns_and_the_spare_goes_with_the_name(shm_folder, persist):
    watch, inodes = hal.watch("policy"), set()
    for step, size in enumerate([5000, 5000, 5000, 70_000, 3, 5001, 5000]):
        bundle = publish(step, size, persist=persist)
        assert watch.latest()["w"].tolist() == [step] * size
        inodes.add(inode(shm_folder))
        assert len(os.listdir(shm_folder)) == min(step + 1, 2)
        assert [info.nbytes for info in hal.bundles()] == [bundle.nbytes]
    assert len(inodes) == 2
    bundle.close()
    assert os.listdir(shm_folder) == ["policy.bundle"]
    watch.close()
    assert os.listdir(shm_folder) == ["policy.bundle"] * persist


def test_a_spare_goes_when_room_is_needed_or_its_publisher_has_died(shm_folder):
    publish(1)
    nbytes = publish(2).nbytes
    assert (hal.gc(), os.listdir(shm_folder)) == (nbytes, ["policy.bundle"])
    os.waitpid(fork(lambda: [*map(publish, range(4)), os.kill(os.getpid(), signal.SIGKILL)]), 0)
    hal.gc()
    assert os.listdir(shm_folder) == []


def test_nothing_of_an_old_version_shows_in_a_draft():
    for _ in range(3):
        publish(-1)
    with hal.BundleWriter("policy", replace=True) as writer:
        assert not writer.reserve_array(4000, "i8").any()
        writer.flush()
        assert not hal.BundleReader("policy").read_array().any()


@pytest.mark.parametrize("size", [3, 5000, 40_000])
def test_versions_of_one_form_each_have_their_own_arrays_and_values(size):
    """They share a description, and the later ones are written over the earlier ones' pages."""
    for step, note in enumerate(["a", "a", "a", "b", "longer", "a", "a", "x" * 5000, "y" * 5000]):
        tree = {"odd": np.full(3, step, "u1"), "none": np.ones(0), "w": np.arange(size) + step}
        hal.publish("policy", tree := tree | {"note": note}, replace=True)
        assert_same(hal.attach("policy"), tree)


def publish_more():
    for step in range(10, 16):
        publish(step)


def test_what_a_reader_holds_never_changes(shm_folder, tmp_path):
    held = []
    for step in range(4):
        publish(step)
        held.append(hal.attach("policy")["w"][1:])
    publish(4)
    os.link(shm_folder / "policy.bundle", link := shm_folder / "a user's own link")
    before = link.read_bytes()
    publish_more()
    assert [set(array) for array in held] == [{0}, {1}, {2}, {3}]
    assert link.read_bytes() == before


def test_what_a_forked_child_holds_never_changes():
    publish(0)
    publish(1)
    held = [hal.attach("policy")["w"]]

    def check():
        assert set(held[0]) == {1}

    with forked(check):
        held.clear()
        publish_more()


def test_a_writers_reserved_array_never_changes():
    publish(0)
    writer = hal.BundleWriter("policy", replace=True)
    (reserved := writer.reserve_array(5000, "i8"))[...] = 1
    writer.flush()
    publish_more()
    assert set(reserved) == {1}


@pytest.mark.parametrize("size", [5000, 500_000])
def test_what_is_on_its_way_to_another_process_never_changes(size):
    hooks = hal.plugin.discovery.host_hooks()
    publish(0, size)
    publish(1, size)
    data = hooks.hal_attach("policy", False)
    export, before = hooks.hal_refer(data), data.tobytes()
    del data
    publish_more()
    assert hooks.hal_follow(export).tobytes() == before


def test_a_worker_takes_a_reused_file_by_reference():
    with hal.spawn(Service) as worker:
        for step in range(6):
            publish(step)
            assert set(worker.call("echo", hal.attach("policy")["w"])) == {step}


def test_what_an_exit_handler_holds_never_changes():
    publish(0)
    publish(1)
    code = """
        import atexit
        atexit.register(lambda: (print(flush=True), input(), print(set(held.tolist()))))
        held = hal.attach("policy")["w"]
    """
    with background_python(code) as reader:
        reader.stdout.readline()
        publish_more()
        assert reader.communicate("\n")[0] == "{1}\n"


def test_a_publisher_that_has_reused_pages_leaves_nothing_at_exit(shm_folder):
    run_python("for step in range(5): hal.publish('policy', np.full(50_000, step), replace=True)")
    assert os.listdir(shm_folder) == []


def republish_around_a_look(monkeypatch):
    """When next asked whether it persists, the file is a spare, and then has the name again."""
    persists = folder_module.persists

    def stalled(descriptor):
        monkeypatch.setattr(folder_module, "persists", persists)
        publish(2, persist=True)
        found = persists(descriptor)
        publish(3, persist=True)
        return found

    publish(0, persist=True)
    publish(1, persist=True)
    monkeypatch.setattr(folder_module, "persists", stalled)


def test_a_slow_collector_leaves_a_file_that_has_come_to_persist_again(shm_folder, monkeypatch):
    republish_around_a_look(monkeypatch)
    before = inode(shm_folder)
    with folder_module.Folder(str(shm_folder)) as folder, folder.open(b"policy.bundle") as file:
        assert folder.collect(b"policy.bundle", file) == 0
    assert (inode(shm_folder), hal.attach("policy", key="step")) == (before, 3)


def test_a_collector_does_not_mind_a_writer_that_removes_its_own_draft(shm_folder, monkeypatch):
    """A writer with no O_TMPFILE does that, if a collector has locked its new file first."""
    publish(0)
    (draft := shm_folder / "lost.draft").touch()
    leads_to = folder_module.Folder.leads_to

    def then_removed(folder, file, status):
        found = leads_to(folder, file, status)
        if file == b"lost.draft":
            draft.unlink()
        return found

    monkeypatch.setattr(folder_module.Folder, "leads_to", then_removed)
    assert (hal.gc(), draft.exists()) == (0, False)


def test_a_slow_reader_finds_a_file_that_has_come_to_persist_again(shm_folder, monkeypatch):
    republish_around_a_look(monkeypatch)
    before = inode(shm_folder)
    assert (hal.attach("policy", key="step"), inode(shm_folder)) == (3, before)


def test_a_watch_works_in_a_child_that_was_forked_as_another_thread_read(monkeypatch):
    watch, is_reading, may_go_on = hal.watch("policy"), threading.Event(), threading.Event()

    def stalled(*arguments):
        monkeypatch.setattr("hal.shared.watching.read_newest", read_newest)
        is_reading.set()
        may_go_on.wait()
        return read_newest(*arguments)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        assert watch.latest()["step"] == 1

    publish(1)
    monkeypatch.setattr("hal.shared.watching.read_newest", stalled)
    (thread := threading.Thread(target=watch.latest)).start()
    assert is_reading.wait(30)
    with forked(child):
        may_go_on.set()
        thread.join()


def test_an_empty_file_is_refused_as_attach_refuses_it(shm_folder):
    store(shm_folder, b"")
    with pytest.raises(hal.CorruptDataError):
        hal.watch("stored").latest()


def test_a_watch_follows_a_store_whose_wrapper_returns_other_arrays():
    class Copying:
        @hal.plugin.hookimpl(wrapper=True)
        def hal_attach(self):
            data = yield
            return None if data is None else data.copy()

    watch = hal.watch("policy")
    with hal.plugin.wrap(Copying()):
        for step in range(3):
            publish(step)
            assert (tree := watch.next(timeout=0))["step"] == step
            assert watch.latest() is tree

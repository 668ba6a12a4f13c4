"""The store: the backend's own hooks between two processes, and then bundles in it."""

import os

import numpy as np
import pytest

import hal
from hal.plugin import Export

pytestmark = pytest.mark.store

PAGE = os.sysconf("SC_PAGESIZE")
OLD, NEW = b"old" * PAGE, b"newer"


def listed(hooks, name):
    return [info for info in hooks.hal_list(None) if info.name == name]


def test_nobody_sees_a_draft_until_it_is_committed(host_hooks, here, peer, name):
    name += " /é%"
    draft = here.create(name, OLD)
    assert (peer.read(name), here.read(name), listed(host_hooks, name)) == (None, None, [])
    host_hooks.hal_commit(draft, False)
    assert peer.read(name) == here.read(name) == OLD


def test_a_draft_that_is_released_leaves_nothing(host_hooks, here, peer, name):
    draft = here.create(name, OLD)
    host_hooks.hal_release(draft)
    host_hooks.hal_release(draft)
    assert peer.read(name) is None
    peer.publish(name, NEW)
    assert here.read(name) == NEW


def test_pieces_are_written_end_to_end_among_zeros(host_hooks, here, name):
    pieces = [np.arange(6, dtype="f4").reshape(2, 3), np.empty(0, "u1"), np.array(7, "i2")]
    pieces += [np.full(1, number, "u2") for number in range(2000)]
    draft = here.create(name, b"head")
    host_hooks.hal_extend(draft, 5000)
    host_hooks.hal_write(draft, 9, pieces)
    host_hooks.hal_commit(draft, False)
    written = b"".join(piece.tobytes() for piece in pieces)
    assert here.read(name) == (b"head".ljust(9, b"\0") + written).ljust(5000, b"\0")


def test_what_is_cut_from_a_draft_comes_back_as_zeros(host_hooks, here, name):
    draft = here.create(name, OLD)
    host_hooks.hal_extend(draft, 2)
    host_hooks.hal_extend(draft, 6)
    host_hooks.hal_commit(draft, False)
    assert here.read(name) == b"ol\0\0\0\0"


def test_a_mapped_part_writes_the_draft_and_after_the_commit_only_itself(
    host_hooks, here, peer, name
):
    draft = here.create(name, OLD)
    part = host_hooks.hal_map(draft, PAGE + 5, 4)
    assert part.tobytes() == OLD[PAGE + 5 : PAGE + 9]
    host_hooks.hal_extend(draft, 64 * PAGE)
    part[:] = 1
    host_hooks.hal_commit(draft, False)
    assert part.tolist() == [1] * 4
    part[:] = 2
    expected = OLD[: PAGE + 5] + b"\1" * 4 + OLD[PAGE + 9 :]
    assert peer.read(name) == expected.ljust(64 * PAGE, b"\0")
    host_hooks.hal_release(draft)
    assert part.tolist() == [2] * 4


def test_a_draft_that_cannot_fit_is_refused_and_harms_nothing(host_hooks, here, name):
    with pytest.raises(hal.OutOfMemoryError):
        host_hooks.hal_create(name, 1 << 60, False)
    draft = here.create(name, NEW)
    with pytest.raises(hal.OutOfMemoryError):
        host_hooks.hal_extend(draft, 1 << 60)
    host_hooks.hal_commit(draft, False)
    assert here.read(name) == NEW


def test_an_attached_array_is_aligned_and_read_only_or_private(host_hooks, peer, name):
    peer.publish(name, OLD)
    shared, private = host_hooks.hal_attach(name, False), host_hooks.hal_attach(name, True)
    for array in (shared, private):
        assert (array.dtype, array.shape, array.ctypes.data % PAGE) == (np.uint8, (len(OLD),), 0)
    assert not shared.flags.writeable
    private[:] = 0
    assert shared.tobytes() == peer.read(name) == OLD


@pytest.mark.parametrize("persist", [False, True])
def test_a_name_that_is_held_or_persists_is_taken(host_hooks, here, peer, name, persist):
    late = here.create(name, NEW)
    peer.publish(name, OLD, persist=persist)
    if persist:
        peer.release_all()
    with pytest.raises(hal.AlreadyExistsError):
        here.create(name, NEW)
    with pytest.raises(hal.AlreadyExistsError):
        host_hooks.hal_commit(late, False)
    assert here.read(name) == OLD


def test_replacing_takes_the_name_at_the_commit_and_readers_keep_theirs(
    host_hooks, here, peer, name
):
    peer.publish(name, OLD)
    peer.attach(name)
    draft = here.create(name, NEW, replace=True)
    assert peer.read(name) == OLD
    host_hooks.hal_commit(draft, False)
    assert (peer.read(name), peer.attached()) == (NEW, [OLD])
    peer.release_all()  # which concerns only the old one
    peer.detach()
    assert peer.read(name) == NEW


def test_a_bundle_lives_while_it_has_a_publisher_or_a_reader(host_hooks, here, peer, name):
    here.publish(name, OLD)
    peer.attach(name)
    here.release_all()
    host_hooks.hal_collect()
    assert (here.read(name), len(listed(host_hooks, name))) == (OLD, 1)
    peer.detach()
    assert (here.read(name), listed(host_hooks, name)) == (None, [])


def test_readers_alone_do_not_keep_a_name_from_a_new_publisher(here, peer, name):
    here.publish(name, OLD)
    peer.attach(name)
    here.release_all()
    here.publish(name, NEW)
    assert (peer.read(name), peer.attached()) == (NEW, [OLD])


def test_unlinking_takes_the_name_and_not_the_memory(host_hooks, here, peer, name):
    assert host_hooks.hal_unlink(name) is False
    peer.publish(name, OLD)
    peer.attach(name)
    assert host_hooks.hal_unlink(name) is True
    assert (peer.read(name), peer.attached()) == (None, [OLD])
    assert host_hooks.hal_unlink(name) is False


def test_the_list_describes_live_bundles(host_hooks, here, peer, name):
    peer.publish(name, OLD)
    here.publish(name + " kept", NEW, persist=True)
    here.release_all()
    [held], [kept] = listed(host_hooks, name), listed(host_hooks, name + " kept")
    assert (held.kind, held.nbytes, held.persists) == ("bundle", len(OLD), False)
    assert (kept.kind, kept.nbytes, kept.persists) == ("bundle", len(NEW), True)
    assert held.in_use in (True, None)
    assert kept.in_use in (False, None)
    assert len(host_hooks.hal_list(1)) <= 1


def test_a_reference_means_the_memory_whatever_becomes_of_the_name(
    host_hooks, here, peer, name, channel
):
    here.publish(name, OLD)
    if (export := host_hooks.hal_refer(host_hooks.hal_attach(name, False))) is None:
        pytest.skip("its hal_refer cannot describe a bundle, so calls copy them")
    assert len(export.token) <= 128
    here.publish(name, NEW, replace=True)
    host_hooks.hal_send(channel, export.token, [export.descriptor] if export.descriptor else [])
    peer.follow()
    assert peer.attached() == [OLD]
    assert not host_hooks.hal_follow(export).flags.writeable


def test_a_reference_that_is_wrong_is_refused(host_hooks):
    with pytest.raises(hal.CorruptDataError):
        host_hooks.hal_follow(Export(b"not a reference"))


def test_a_death_ends_all_but_what_persists_or_is_read(
    host_hooks, here, peer, name, fork_peer, kill_peer
):
    held, kept, read, drafted, ours = names = [f"{name} {number}" for number in range(5)]
    try:
        peer.publish(held, OLD)
        peer.publish(kept, OLD, persist=True)
        peer.publish(read, OLD)
        peer.draft(drafted, OLD)
        fork_peer(True)  # a forked child holds nothing
        here.attach(read)
        here.publish(ours, OLD)
        peer.attach(ours)
        here.release_all()
        kill_peer()
        assert [len(listed(host_hooks, each)) for each in names] == [0, 1, 1, 0, 0]
        # A store may have freed the dead ones as their process ended.
        assert not 0 < host_hooks.hal_collect() < len(OLD)
        assert host_hooks.hal_collect() == 0
        assert list(map(here.read, names)) == [None, OLD, OLD, None, None]
    finally:
        host_hooks.hal_unlink(kept)
    here.publish(held, NEW)
    assert here.read(held) == NEW


def test_bundles_are_kept_in_it(run_on_host):
    program = """
        class Reader(Echo):
            def total(self, name):
                return hal.attach(name)["numbers"].sum()

        with hal.publish(name, {"numbers": np.arange(500_000)}), hal.spawn(Reader) as worker:
            print(worker.call("total", name))
            print(worker.call("echo", hal.attach(name)["numbers"][-2:]).sum())
            with hal.BundleWriter(name, replace=True) as writer:
                writer.reserve_array(3, "u1")[:] = 7
                writer.flush()
                print(hal.BundleReader(name).read_array().sum())
                print(sum(info.name == name for info in hal.bundles()))
        print(sum(info.name == name for info in hal.bundles()))
    """
    assert run_on_host(program).split() == ["124999750000", "999997", "21", "1", "0"]

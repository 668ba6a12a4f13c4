"""Attached arrays and shared arrays in calls. The conformance suite has the tensors."""

import contextlib
import os
import signal

import numpy as np
import pytest

import hal
from hal.testing.borrower import Borrower
from hal.testing.comparing import assert_same
from hal.testing.watching import hook_calls
from support.processes import background_python, forked, run_python, slot_sizes, wait_until

pytestmark = pytest.mark.core
GRID = np.arange(1 << 18, dtype="f8").reshape(512, 512)
VIEWS = [
    lambda a: a,
    lambda a: a[::-1, 3],
    lambda a: a.T[5:],
    lambda a: a[7, 7, ...],
    lambda a: a[:0],
]


@pytest.fixture(params=["worker", "server"])
def client(request, spawn):
    if request.param == "worker":
        yield spawn()
        return
    code = "from support.service import Service; hal.serve(Service(), 'service')"
    with background_python(code), hal.connect("service", timeout=60) as connection:
        yield connection


def attached(name, tree):
    with hal.publish(name, tree):
        return hal.attach(name)


def test_an_attached_array_goes_by_reference_and_stays_read_only(client):
    array = attached("grid", GRID)
    for view in VIEWS:
        assert_same(client.call("echo", view(array)), view(GRID))
    assert not client.call("evaluate", "x.flags.writeable", array)
    assert not client.call("echo", {"a": array, "b": np.ones(3)})["a"].flags.writeable
    assert max(slot_sizes(client.pid)) == 64 << 10


@pytest.mark.parametrize("rows", [1, 512])
def test_the_reference_is_to_the_memory_and_not_the_name(client, rows):
    old = attached("grid", GRID[:rows])
    with hal.publish("grid", -GRID[:rows], replace=True):
        found = client.call("echo", old)
    assert_same(found, GRID[:rows])
    assert not client.call("evaluate", "x.flags.writeable", old)
    assert max(slot_sizes(client.pid)) == 64 << 10


def test_a_bundle_is_passed_once_and_lives_while_either_side_has_it(client):
    array = attached("grid", GRID)
    with hook_calls("refer") as calls:
        for _ in range(3):
            client.call("keep", array[1])
    del array
    assert (len(calls), [bundle.name for bundle in hal.bundles()]) == (1, ["grid"])
    assert_same(client.call("all_kept"), [GRID[1]] * 3)
    client.call("forget")
    wait_until(lambda: not hal.bundles())


def test_arrays_of_more_bundles_than_a_call_can_refer_to_are_copied(client):
    arrays = [attached(str(number), np.full(3, number)) for number in range(80)]
    assert client.call("evaluate", "[(a[0], a.flags.writeable) for a in x]", arrays) == [
        (number, False) for number in range(80)
    ]


def test_many_large_bundles_need_few_descriptors():
    run_python("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        arrays = []
        for number in range(70):
            with hal.publish(str(number), np.full(1 << 17, number)):
                arrays.append(hal.attach(str(number)))
        with hal.spawn(__import__, args=("numpy",)) as worker:
            assert [worker.call("max", array) for array in arrays] == list(range(70))
    """)


def test_a_shared_array_is_filled_in_place_by_either_side(client):
    array = hal.shared_array((512, 512), "f8")
    assert (array.any(), array.flags.writeable, array.ctypes.data % 64) == (False, True, 0)
    array[...] = GRID
    client.call("evaluate", "x.__iadd__(1).size", array[::2])
    assert_same(array, GRID + (np.arange(512) % 2 == 0)[:, None])
    made = client.call("evaluate", "x.append(hal.shared_array(4, 'u1')) or x", [])[0]
    made[...] = 3
    assert client.call("evaluate", "x.sum()", made) == 12


def test_a_shared_array_goes_once_both_sides_have_dropped_it(client):
    client.call("pid")
    client.call("evaluate", "None", hal.shared_array(1 << 20, "u1"))
    wait_until(lambda: 1 << 20 not in slot_sizes(client.pid) + slot_sizes())


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [(3, object, TypeError), (-1, "f4", ValueError), (1 << 50, "u1", MemoryError)],
)
def test_a_shared_array_that_cannot_be_is_refused(shape, dtype, error):
    with pytest.raises(error):
        hal.shared_array(shape, dtype)


def test_too_many_shared_arrays_are_refused_and_not_silently_copied(shared_worker):
    with pytest.raises(ValueError, match="64 shared arrays"):
        shared_worker.call("echo", [hal.shared_array(1, "u1") for _ in range(65)])


def test_a_restarted_worker_gets_the_references_afresh(spawn):
    worker, array = spawn(restart=True), attached("grid", GRID)
    worker.call("keep", array)
    dying, waiting = worker.submit("segfault"), worker.submit("evaluate", "x.sum()", array)
    assert isinstance(dying.exception(), hal.WorkerDiedError)
    assert waiting.result() == GRID.sum()


def test_a_tree_of_many_tensors_is_lent_and_returned(client):
    tree = {str(n): np.full(n % 7 + (70_000 if n % 100 == 0 else 0), n, "u4") for n in range(500)}
    with hal.open("shm") as device:
        tensors = device.put(tree)
        for _ in range(3):
            assert_same(device.get(client.call("echo", tensors)), tree)


def test_a_borrower_writes_through_dlpack(client):
    client.call("execute", "from hal.testing.exports import from_dlpack")
    with hal.open("shm") as device:
        tensor = device.zeros(1 << 17, "f8")
        for turn in range(1, 4):
            client.call("evaluate", "from_dlpack(x).__iadd__(1).size", tensor)
            assert set(tensor.numpy()) == {turn}


def test_a_result_comes_to_a_process_that_has_no_device_open():
    code = """
        from support.service import Service
        with hal.spawn(Service) as worker:
            tensor = worker.call("evaluate", "hal.open('shm').put(np.arange(3))")
        print(tensor.device.info.id, tensor.numpy())
    """
    assert run_python(code) == "shm:0 [0 1 2]\n"


def test_a_forked_child_has_its_own_copy_of_a_tensor_that_was_lent(shared_worker):
    def in_child():
        assert not tensor.numpy().any()
        with hal.spawn(Borrower) as worker:
            assert not worker.call("swap", tensor, 7).any()

    with hal.open("shm") as device:
        tensor = device.zeros(1 << 20, "u1")
        for _ in range(2):
            shared_worker.call("keep", tensor)
        with forked(in_child):
            tensor.fill(1)
            tensor.numpy()
        assert set(tensor.numpy()) == {1}


def test_a_tensor_stays_lent_past_a_timeout_until_the_late_reply(tmp_path):
    with (
        hal.Server(Borrower(), "service").start(),
        hal.open("shm") as device,
        hal.connect("service", call_timeout=0.2) as client,
    ):
        tensor = device.zeros(4, "u1")
        with pytest.raises(hal.CallTimeoutError):
            client.call("swap", tensor, 1, str(tmp_path / "gate"))
        (tmp_path / "gate").touch()
        assert tensor.numpy().all()


def test_cancelling_or_interrupting_a_call_ends_its_loan(spawn, tmp_path, assert_ctrl_c_ends):
    worker = spawn(Borrower)
    with hal.open("shm") as device:
        tensors = [device.zeros(4, "u1") for _ in range(10)]
        assert_ctrl_c_ends(worker.call, "swap", tensors[0], 1, gate := str(tmp_path / "gate"))
        futures = [worker.submit("swap", tensor, 1, gate) for tensor in tensors[1:]]
        assert futures[-1].cancel()
        (tmp_path / "gate").touch()
        assert [tensor.numpy()[0] for tensor in tensors] == [1] * 9 + [0]


def test_a_server_lets_go_of_a_killed_lenders_memory(tmp_path):
    code = f"""
        client, tensor = hal.connect("service"), hal.open("shm").zeros(3 << 20, "u1")
        client.call("swap", tensor, 1, {str(tmp_path / "gate")!r})
    """
    with hal.Server(Borrower(), "service").start(), background_python(code) as process:
        wait_until(lambda: 3 << 20 in slot_sizes())
        os.kill(process.pid, signal.SIGKILL)
        (tmp_path / "gate").touch()
        wait_until(lambda: 3 << 20 not in slot_sizes())


def test_what_cannot_be_lent_is_named(shared_worker, lazy):
    with hal.open("shm") as device:
        table = device.transfers.index_table([device.zeros(1, "u1")])
        for leaf, message in (
            (table, "index table"),
            (hal.TensorSpec(1, "u1"), "TensorSpec"),
            (lazy[0].zeros(1, "u1"), "cannot share memory"),
        ):
            with pytest.raises(TypeError, match=rf"arguments\[0\]\['x'\] is .*{message}"):
                shared_worker.call("echo", {"x": leaf})


def test_publish_takes_a_tree_of_tensors():
    with (
        hal.open("shm") as device,
        contextlib.closing(hal.publish("grid", {"a": device.put(GRID)})),
    ):
        assert_same(hal.attach("grid"), {"a": GRID})


@pytest.mark.parametrize("is_held", [False, True])
def test_a_server_that_was_left_cannot_overwrite_a_lent_tensor_later(tmp_path, is_held):
    gate = tmp_path / "gate"
    with hal.open("shm") as device:
        with hal.Server(Borrower(), "service").start():
            client, tensor = hal.connect("service"), device.zeros(1 << 20, "u1")
            for _ in range(2):
                client.call("keep", tensor)
            client.submit("swap", tensor, 7, str(gate))
            with pytest.raises(hal.CallTimeoutError, match="still lent"):
                client.with_timeout(0.05).call("keep", tensor)
            if is_held:
                tensor.fill(1)
            client.close(0)
            if not tensor.freed:
                tensor.fill(3)
            gate.touch()
        assert tensor.freed or set(tensor.numpy()) == {3}
        assert is_held or not tensor.freed


def test_closing_a_device_does_not_wait_for_a_borrower(spawn, tmp_path):
    with hal.open("shm") as device:
        future = spawn(Borrower).submit("swap", device.put(np.ones(3)), 2, str(tmp_path / "gate"))
    (tmp_path / "gate").touch()
    assert future.result().sum() == 3


def test_kept_references_take_few_descriptors_and_mappings():
    run_python("""
        import resource
        from support.processes import slot_sizes
        from support.service import Service
        with hal.spawn(Service) as worker:
            worker.call("execute", "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))")
            arrays = [hal.shared_array(1, "u1") for _ in range(100)]
            for array in arrays:
                worker.call("evaluate", "x.fill(1)", array)
            assert all(arrays)
            del arrays, array
            worker.call("execute", "table = hal.shared_array((2000, 2), 'u1')")
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            rows = [worker.call("evaluate", "table[x]", row) for row in range(2000)]
            assert len(slot_sizes()) < 10
    """)


@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_array_and_a_read_only_view_of_it_keep_their_own_flags(client, order):
    array = hal.shared_array(4, "u1")
    view = array.view()
    view.flags.writeable = False
    sent, flags = [array, view][::order], [True, False][::order]
    assert client.call("evaluate", "[each.flags.writeable for each in x]", sent) == flags
    assert [each.flags.writeable for each in client.call("echo", sent)] == flags

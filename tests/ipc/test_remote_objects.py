"""Objects that stay in the server."""

import contextlib
import copy
import gc

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from support.processes import background_python, wait_until
from support.service import Service

ALIVE = "len(living)"


@pytest.fixture(params=["worker", "server"])
def clients(request, spawn):
    """Two clients: of two workers, or of one server."""
    if request.param == "worker":
        yield spawn(restart=True), spawn()
        return
    with hal.Server(Service(), "service").start(), contextlib.ExitStack() as stack:
        yield [stack.enter_context(hal.connect("service")) for _ in range(2)]


def test_a_handle_calls_its_object_and_stands_for_it_in_calls(clients):
    client = clients[0]
    tree = client.call("tallies", 1, 10)
    one, ten = tree["tallies"]
    assert (one.call("add", 2), one.proxy.add(amount=3), ten.submit("add", 1).result()) == (
        3,
        6,
        11,
    )
    assert client.call("evaluate", "x['a'].total + x['b'][0].total", {"a": one, "b": [ten]}) == 17
    assert one.call("twin").proxy.add(0) == 6
    assert repr(one) == "<hal.RemoteObject Tally>"
    with pytest.raises(AttributeError, match="only public"):
        one.call("__init__", 0)


def test_an_object_goes_with_its_handle_even_if_no_call_follows(clients, tmp_path):
    client = clients[0]
    for name, let_go in (("released", hal.RemoteObject.release), ("dropped", id)):
        handle = client.call("tallies", 0)["tallies"][0]
        handle.call("touch_at_death", str(tmp_path / name))
        let_go(handle)
        del handle
        wait_until((tmp_path / name).exists)
    assert client.call("evaluate", ALIVE) == 0


def test_calls_already_made_keep_the_object(clients):
    with clients[0].call("tallies", 0)["tallies"][0] as handle:
        futures = [handle.submit("add", 1) for _ in range(50)]
    assert futures[-1].result() == 50


def test_a_stale_handle_is_a_clear_error(clients):
    client, other = clients
    released, foreign, forged = client.call("tallies", 0, 0, 0)["tallies"]
    released.release()
    released.release()
    inner_of(forged).value += 1
    for use, message in (
        (lambda: released.call("add", 1), "has been released"),
        (lambda: client.call("echo", [released]), "has been released"),
        (lambda: other.call("echo", foreign), "another client"),
        (lambda: other.submit("echo", foreign).result(), "another client"),
        (lambda: forged.call("add", 1), "no object for a handle"),
    ):
        with pytest.raises(hal.ClosedError, match=message):
            use()
    inner_of(forged).value -= 1
    assert foreign.call("add", 1) == forged.call("add", 1) == 1


def test_one_clients_token_is_no_good_to_another():
    with hal.Server(Service(), "service").start(), hal.connect("service") as client:
        with hal.connect("service") as other:
            theirs, own = (each.call("tallies", 0)["tallies"][0] for each in (client, other))
            inner_of(own).value = inner_of(theirs).value
            with pytest.raises(hal.ClosedError, match="no object"):
                own.call("add", 1)
        assert theirs.call("add", 1) == 1


def test_a_handle_from_before_a_restart_is_stale(spawn):
    worker = spawn(restart=True)
    handle = worker.call("tallies", 0)["tallies"][0]
    with pytest.raises(hal.WorkerDiedError):
        worker.call("segfault")
    with pytest.raises(hal.ClosedError, match="restarted"):
        handle.call("add", 1)


def test_a_killed_clients_objects_are_released():
    code = "kept = hal.connect('service').call('tallies', 0, 0); print(flush=True); time.sleep(600)"
    with hal.Server(Service(), "service").start(), hal.connect("service") as client:
        with background_python(code) as process:
            process.stdout.readline()
            assert client.call("evaluate", ALIVE) == 2
        wait_until(lambda: client.call("evaluate", ALIVE) == 0)


def test_a_handle_keeps_its_worker_open():
    handle = hal.spawn(Service).call("tallies", 0)["tallies"][0]
    gc.collect()
    assert handle.call("add", 1) == 1


def test_handles_go_only_where_they_mean_something(clients):
    client = clients[0]
    handle = client.call("tallies", 0)["tallies"][0]
    for misuse in (
        lambda: client.call("echo", hal.remote(np.ones(3))),
        lambda: hal.publish("name", {"handle": handle}),
        lambda: copy.copy(handle),
    ):
        with pytest.raises(TypeError):
            misuse()
    assert handle.call("add", 1) == 1

"""Long runs: a little of each always, and the full length in the soak, which prints figures."""

import gc
import sys

import numpy as np
import pytest

import hal
from hal.testing.watching import function_calls
from support.processes import holdings, run_python, status_bytes
from support.variants import parameters, prepare

MIB = 1 << 20
pytestmark = pytest.mark.timeout(3600)


def counts(short, long):
    return pytest.mark.parametrize("count", [short, pytest.param(long, marks=pytest.mark.soak)])


VICTIMS = {
    "sharing": ("publisher", "server", "client", "worker", "isolated"),
    "serving": ("replicator", "fleet_client", "a server's replica", "a worker's replica"),
    "versions": ("learner", "follower", "forker", "copier", "referrer"),
}


@counts(40, 2000)
@pytest.mark.parametrize("kind", VICTIMS)
def test_a_storm_of_kills_tears_hangs_and_leaks_nothing(kind, count):
    code = f"from support.storm import storm; print(*storm({count}, {count}, {kind!r}))"
    print("killed, and rounds checked:", report := run_python(code, timeout=3000))
    assert all(victim in report for victim in VICTIMS[kind])


def usage():
    gc.collect()
    return {**holdings(), "objects": sys.getallocatedblocks(), "bytes": status_bytes("RssAnon")}


def assert_flat(subject, before, after):
    print(subject, "went from", before, "to", after)
    # Caches fill and start afresh, and a slot each way comes and goes for pipelined calls.
    slack = {"objects": 2000, "bytes": 4 * MIB, "mappings": 4}
    assert not [kind for kind in before if after[kind] > before[kind] + slack.get(kind, 0)]


@counts(10_000, 1_000_000)
def test_calls_leave_both_sides_flat(spawn, count):
    worker, small, large = spawn(), np.arange(512), np.arange(20_000)
    hal.publish("weights", small)
    device = hal.open("shm")

    def hundred_calls():
        for number in range(92):
            assert worker.call("echo", small[: 1 + number])[-1] == number
        assert worker.call("echo", {"x": large, "n": 1})["x"][-1] == large[-1]
        assert [f.result() for f in [worker.submit("echo", n) for n in range(2)]] == [0, 1]
        assert worker.call("echo", hal.attach("weights"))[-1] == small[-1]
        assert worker.call("echo", device.put(small)).numpy()[-1] == small[-1]
        assert worker.call("tallies", 5)["tallies"][0].call("add", 1) == 6
        with pytest.raises(ZeroDivisionError):
            worker.call("evaluate", "1 / 0")

    def both_sides():
        gc.collect()
        for _ in range(2):  # the first carries what the worker is to let go of
            theirs = worker.call("evaluate", f"__import__('sys').modules[{__name__!r}].usage()")
        return usage(), theirs

    worker.call("execute", f"import {__name__}")
    for _ in range(130):  # until the caches are full
        hundred_calls()
    before = both_sides()
    for _ in range(count // 100):
        hundred_calls()
    for side, *pair in zip(("the caller", "the worker"), before, both_sides()):
        assert_flat(f"over {count:,} calls, {side}", *pair)


@counts(2000, 100_000)
def test_publishes_leave_the_process_and_the_folder_flat(count, shm_folder):
    def publish(numbers):
        for number in numbers:
            name = f"weights {number if number % 3 else 0}"
            bundle = hal.publish(
                name, {name: np.full(9, number)}, replace=True, persist=number % 3 == 1
            )
            assert hal.attach(name)[name][-1] == number
            if number % 3:
                (bundle.close if number % 3 == 2 else lambda name=name: hal.unlink(name))()

    publish(range(300))
    before = usage()
    publish(range(count))
    assert_flat(f"over {count:,} publishes, the process", before, usage())
    assert sorted(file.suffix for file in shm_folder.iterdir()) == [".bundle", ".draft"]  # a spare


@counts(500, 20_000)
def test_one_publish_or_attach_does_as_much_among_many_bundles_as_among_few(count):
    def work():
        with function_calls() as calls:
            hal.publish("one more", np.zeros(3)).close()
            hal.attach("000000")
        with function_calls() as calls_of_a_miss, pytest.raises(hal.NotFoundError):
            hal.attach("absent")
        return calls.total(), calls_of_a_miss.total()

    gc.collect()
    for number in range(count):
        hal.publish(f"{number:06}", number)
        if number == 120:
            among_few = work()
    gc.collect()
    among_many = work()
    assert among_many[0] <= among_few[0]
    assert among_many[1] < 1.1 * among_few[1]  # its search for a near name varies with the names


HUGE = (4 << 30) + 4099


def marked():
    """Zeros, but for a few bytes on each side of where a 32-bit size or offset would wrap."""
    array, places = np.zeros(HUGE, "u1"), [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, HUGE - 1]
    array[places] = range(1, 7)
    return array, places


@pytest.mark.soak
@pytest.mark.parametrize("path", ["bundle", "call", *parameters(["shm", "shm-isolated", "cuda"])])
@pytest.mark.xdist_group("memory")
def test_an_array_of_over_4_gib_arrives_whole(request, spawn, path):
    array, places = marked()
    if path == "bundle":
        with hal.publish("huge", [array, np.arange(3)]):
            found, after = hal.attach("huge")
    elif path == "call":
        found, after = spawn().call("echo", [array, np.arange(3)])
    else:
        with hal.open(prepare(request, path)) as device:
            tensor, after = device.put([array, np.arange(3)])
            assert tensor[2**32 : 2**32 + 2].numpy().tolist() == [5, 0]
            found, after = device.get([tensor, after])
    assert (len(found), found[places].tolist()) == (HUGE, [1, 2, 3, 4, 5, 6])
    assert (np.count_nonzero(found), after.tolist()) == (6, [0, 1, 2])


@pytest.mark.soak
@pytest.mark.vulkan
@pytest.mark.xdist_group("memory")
def test_vulkan_takes_an_array_of_over_4_gib_or_names_its_limit(request):
    array, places = marked()
    with hal.open(prepare(request, "vulkan")) as device:
        try:
            assert device.put(array).numpy()[places].tolist() == [1, 2, 3, 4, 5, 6]
        except hal.OutOfMemoryError as error:
            assert "in one piece" in str(error)  # noqa: PT017

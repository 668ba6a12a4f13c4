"""Typical programs, for the tests that make them fail at each step. Each checks its own results."""

import numpy as np

import hal
from support.service import Service

#: Large enough to be leased, and not copied.
LEASED = 20_000


def use_device(device, kernels):
    tree = device.put({"small": np.arange(4, dtype="u4"), "large": np.ones(1 << 16, "u4")})
    stream, tensor = device.stream(), device.empty(4, "u4")
    tensor.copy_from(tree["small"], stream=stream)
    tensor[:2].fill(5)
    with stream.capture() as capture:
        stream.launch(kernels["step"], 4, writes=tensor, scalars=[1])
    capture.replay()
    capture.replay(device.stream())
    small, large = device.get([tensor, tree["large"]])
    assert small.tolist() == [(value * 3 + 1) * 3 + 1 for value in (5, 5, 2, 3)]
    assert large.all()


def use_device_in_background(device):
    stream, seen = device.stream(), []
    tensor = device.put_async(np.arange(4), stream=stream).result()
    stream.callback(lambda: seen.append(tensor.numpy().tolist()))
    tensor.fill(7, stream=stream)
    assert device.get_async(tensor).result().tolist() == [7] * 4
    stream.record().synchronize()
    assert seen == [[0, 1, 2, 3]]


def use_server(name):
    server = hal.Server(Service(), name, threads=2)
    try:
        server.start().close()
    finally:
        server.close()


def use_connection(name):
    with hal.connect(name) as client:
        assert client.proxy(1) == 2


def use_bundles():
    with hal.publish("weights", {"w": np.arange(4)}, replace=True):
        old = hal.attach("weights")
        with hal.BundleWriter("weights", replace=True) as writer:
            writer.reserve_array(4, "i8")[:] = 7
            writer.flush()
            assert hal.BundleReader("weights").read_array().tolist() == [7] * 4
            assert [info.name for info in hal.bundles()] == ["weights"]
            hal.unlink("weights")
    assert old["w"].tolist() == [0, 1, 2, 3]
    hal.gc()


def use_client(client):
    sent = np.arange(LEASED)
    assert client.call("echo", {"x": sent, "n": 3})["x"][-1] == LEASED - 1
    assert client.submit("full", 4, 7).result().tolist() == [7] * 4


def use_streams(client):
    """Enough items for the generator to wait for its reader, and one that is left half-way."""
    assert list(client.call("evaluate", "(n for n in range(20))")) == list(range(20))
    with client.submit("evaluate", "(n for n in range(99))").result() as items:
        assert next(items) == 0


def use_references(client, device):
    with hal.publish("weights", np.arange(4), replace=True):
        assert client.call("echo", hal.attach("weights")).tolist() == [0, 1, 2, 3]
    client.call("add_in_place", shared := hal.shared_array(4, "i8"), 2)
    assert shared.tolist() == [2] * 4
    assert client.call("echo", device.put(np.arange(4))).numpy().tolist() == [0, 1, 2, 3]
    with client.call("tallies", 5)["tallies"][0] as tally:
        assert tally.call("add", 1) == 6

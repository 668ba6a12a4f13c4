"""Bundles in a device's memory."""

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same

pytestmark = pytest.mark.export

_TIED = np.arange(70_000, dtype="u4").reshape(700, 100)
TREE = {
    "embed": _TIED,
    "head": _TIED,
    "layers": [np.arange(3, dtype="u1"), np.arange(12.0).reshape(3, 4).T, np.empty((0, 2), "f4")],
    "step": 7,
}


def test_every_process_reads_the_one_copy(device, borrower, name):
    with hal.publish(name, TREE, device=device):
        in_use = device.pool.in_use
        tree = hal.attach(name, device=device)
        assert tree["embed"] is tree["head"]
        assert (tree["embed"].read_only, device.pool.in_use) == (True, in_use)
        assert_same(device.get(tree), TREE)
        assert_same(hal.attach(name, device=device, key=("layers", 1)).numpy(), TREE["layers"][1])
        assert_same(borrower.call("attach", name, device.info.id), TREE)
        with pytest.raises(hal.WorkerDiedError):
            borrower.call("die", None)
        assert_same(borrower.call("attach", name, device.info.id), TREE)
        assert_same(hal.attach(name), TREE)
        (info,) = (each for each in hal.bundles() if each.name == name)
        assert (info.device, info.nbytes > _TIED.nbytes) == (device.info.id, True)
    assert_same(device.get(tree), TREE)


def test_its_readers_keep_a_bundle_after_its_publisher(device, borrower, name):
    with hal.publish(name, {"w": device.put(_TIED)[:, ::2]}, device=device):
        borrower.call("attach", name, device.info.id)
    assert_same(hal.attach(name, device=device)["w"].numpy(), _TIED[:, ::2])


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_no_command_writes_a_bundles_tensor(device, borrower, name, is_uploaded):
    with hal.publish(name, _TIED, device=None if is_uploaded else device):
        tensor = hal.attach(name, device=device)
    other, stream = device.zeros(_TIED.shape, "u4"), device.stream()

    def capture():
        with stream.capture():
            tensor.fill(1)

    for write in (
        lambda: tensor.fill(1),
        lambda: tensor.write(_TIED),
        lambda: tensor[0].write(_TIED[1]),
        lambda: tensor[:, 3].fill(1),
        lambda: tensor.T.copy_from(other.T),
        lambda: tensor.view("u1").reshape(-1)[1:3].fill(1),
        lambda: tensor.copy_from(other),
        lambda: device.put([_TIED, _TIED + 1], out=[other, tensor]),
        lambda: device.put_async(_TIED, out=tensor).result(),
        lambda: borrower.call("swap", tensor, 1),
        capture,
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert not other.numpy().any()
    assert_same(borrower.call("fill_then_read", other, tensor, 5), _TIED)
    assert (other.numpy() == 5).all()
    tensor.copy().fill(1)
    assert_same(tensor.numpy(), _TIED)


@pytest.mark.kernels
def test_a_kernel_reads_a_bundle_and_cannot_write_it(device, kernels, name):
    values = np.arange(100, dtype="u4")
    with hal.publish(name, [values[:3], values, values + 1], device=device):
        _, a, b = hal.attach(name, device=device)
    out, stream = device.empty(100, "u4"), device.stream()
    stream.launch(kernels["add"], 100, reads=[a, b], writes=out, scalars=[2])
    assert_same(out.numpy(), values * 3 + 1)
    with pytest.raises(ValueError, match="read-only"):
        stream.launch(kernels["step"], 100, writes=a, scalars=[1])

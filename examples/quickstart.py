"""Share weights with workers, call them, kill one, and carry on."""

import os
import signal
import time

import numpy as np

import hal


def forward(weights, batch):
    hidden = np.maximum(batch @ weights["hidden"], 0)
    return hidden @ weights["output"]


class Model:
    def __init__(self, bundle_name):
        self.weights = hal.attach(bundle_name)  # read-only views: no copy

    def forward(self, batch):
        return forward(self.weights, batch)

    def hang(self):
        time.sleep(3600)


random = np.random.default_rng(0)
weights = {
    "hidden": random.standard_normal((512, 8192), np.float32),
    "output": random.standard_normal((8192, 10), np.float32),
}
batch = random.standard_normal((4, 512), np.float32)
expected = forward(weights, batch)


def show(worker, scores):
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=0.1)
    print(f"Worker {worker.pid} answered correctly: classes {scores.argmax(axis=1)}")


with hal.open() as device:
    on_device = device.put(weights)
    np.testing.assert_array_equal(device.get(on_device)["output"], weights["output"])
    print(f"Put the weights on {device.info.id} and got them back")

with (
    hal.publish(f"quickstart-{os.getpid()}", weights) as bundle,
    hal.spawn(Model, args=(bundle.name,), restart=True) as first,
    hal.spawn(Model, args=(bundle.name,), restart=True) as second,
):
    print(f"Published {bundle.nbytes / 2**20:.0f} MiB once, and two workers attached to it")
    show(first, first.call("forward", batch))
    show(second, second.proxy.forward(batch))

    stuck = first.submit("hang")
    waiting = first.submit("forward", batch)
    time.sleep(0.5)
    print(f"Killing worker {first.pid} in the middle of a call, with another call waiting")
    os.kill(first.pid, signal.SIGKILL)
    print(f"The running call failed: {stuck.exception()!r}")
    show(first, waiting.result())

left = [info for info in hal.bundles() if info.name == bundle.name]
print(f"Closed everything. Left in shared memory: {left or 'nothing'}")

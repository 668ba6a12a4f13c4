"""Two workers run a network from one copy of its weights on a device. One is killed, and is back
with no upload.

    python examples/shared_weights.py
    HAL_BACKEND=vulkan python examples/shared_weights.py   # needs glslang, for the GLSL

The network, its kernel and its data are those of digit_reader.py.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from digit_reader import DENSE_CUDA, DENSE_GLSL, dense, train, with_numpy

import hal


class Reader:
    def __init__(self, name):
        self.dev = hal.open()
        self.layers = hal.attach(name, device=self.dev)
        self.allocated = self.dev.pool.in_use
        self.stream = self.dev.stream()
        self.dense = self.dev.kernel(python=dense, glsl=DENSE_GLSL, cuda=DENSE_CUDA)

    def read(self, images):
        x, rows = self.dev.put(images), len(images)
        for index, (w, b) in enumerate(self.layers):
            out = self.dev.empty((rows, len(b)), "f4")
            scalars = [rows, *w.shape, index == 0]
            self.stream.launch(
                self.dense, (len(b), rows), reads=[x, w, b], writes=out, scalars=scalars
            )
            x = out
        return x.numpy().argmax(axis=1), self.allocated


def main():
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), "f4", delimiter=",")
    images, labels = table[:, :64] / 16, table[:, 64].astype(int)
    network, name = train(images[:1200], labels[:1200]), f"digits-{os.getpid()}"
    images, labels = images[1200:], labels[1200:]
    expected = with_numpy(network, images)[1].argmax(axis=1)

    def ask(worker):
        digits, allocated = worker.call("read", images)
        if np.mean(digits == expected) < 0.995:  # rounding may tip a close call
            sys.exit("A worker's answers differ from NumPy's.")
        print(
            f"  worker {worker.pid} is right about {np.mean(digits == labels):.0%} of the digits, "
            f"and allocated {allocated} bytes for the weights"
        )

    with hal.open() as dev, hal.publish(name, network.weights(), device=dev) as bundle:
        print(f"The weights take {bundle.nbytes:,} bytes of {dev.info.id}, once.")
        with (
            hal.spawn(Reader, (name,), restart=True) as first,
            hal.spawn(Reader, (name,), restart=True) as second,
        ):
            ask(first)
            ask(second)
            print(f"Killing worker {second.pid}.")
            os.kill(second.pid, signal.SIGKILL)
            try:
                second.ping()
            except hal.WorkerDiedError as error:
                print(f"  {error}")
            ask(first)
            ask(second)


if __name__ == "__main__":
    try:
        main()
    except hal.HalError as error:
        sys.exit(str(error))
